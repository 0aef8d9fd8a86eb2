"""`doorkeep trust`."""

import click

from doorkeep.cli.options import config_option
from doorkeep.errors import NotAccepted, ServerError, UsageError
from doorkeep.text import format_suggestion, to_single_line
lazy from doorkeep.calls import Review
lazy from doorkeep.cli.settings import load_cli_settings
lazy from doorkeep.cli.signals import run_interruptibly
lazy from doorkeep.cli.ui.formatting import format_review
lazy from doorkeep.cli.ui.terminal import Terminal
lazy from doorkeep.config.launch import describe_launch
lazy from doorkeep.config.settings import Settings
lazy from doorkeep.config.startup import accept_directory, find_unaccepted_dependency
lazy from doorkeep.configured_servers import select_servers
lazy from doorkeep.host import Host


@click.command("trust")
@click.argument("server", required=False)
@click.option("-y", "--yes", "assume_yes", is_flag=True, help="Accept what is shown, without a prompt.")
@config_option
def accept_changes(server: str | None, assume_yes: bool, config: str | None) -> None:
    """Accept this project's doorkeep.yaml, or a SERVER's changed tools or its use of this directory's code.

    With no SERVER, this also writes the lock file that the configuration names.
    """
    settings = load_cli_settings(config)
    terminal = Terminal.detect_terminal()
    if server is not None and server not in settings.servers:
        raise UsageError(f"There is no server named '{server}'.{format_suggestion(server, settings.servers)}")
    accepted_reviews: list[Review] = []

    async def require_acceptance(review: Review) -> bool:
        if terminal and not assume_yes:
            if not await terminal.ask_review(review):
                raise NotAccepted("Not accepted.")
        else:
            click.echo("\n".join(format_review(review)))
            if not assume_yes:
                raise NotAccepted("There is no terminal to prompt on. To accept what is shown, add --yes.")
        accepted_reviews.append(review)
        return True

    async def review_changes() -> None:
        if server and (directory_review := _build_directory_review(server, settings)):
            await require_acceptance(directory_review)
            accept_directory(settings.servers[server], settings)
        selected_settings = select_servers(settings, [server] if server else settings.locks)
        async with Host(selected_settings, reviewer=require_acceptance) as host:
            await host.tools()
            if failures := [status.failure for status in host.describe_servers() if status.failure]:
                raise ServerError("\n".join(failures))

    run_interruptibly(review_changes)
    if accepted_reviews:
        click.echo("Accepted.")
    elif server:
        click.echo(to_single_line(f"{server} has no change to accept."))
    else:
        click.echo("Nothing is waiting for consent. To review a server's tools, pass its name.")


def _build_directory_review(name: str, settings: Settings) -> Review | None:
    dependency = find_unaccepted_dependency(name, settings)
    if not dependency:
        return None
    launch = describe_launch(settings.servers[name], settings)
    details = [
        f"server {name} runs {launch.description}",
        f"`{settings.secrets.mask_text(dependency)}` lets the directory's files, now and after any change, "
        "select the code that runs with this server's permissions and variables.",
    ]
    return Review(f"The server {name} can run code from {launch.directory}", "\n".join(map(to_single_line, details)))
