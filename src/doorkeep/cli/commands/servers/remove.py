"""`doorkeep servers remove`."""

import click

from doorkeep.cli.options import destination_options
from doorkeep.errors import UsageError
from doorkeep.text import format_suggestion, to_single_line
lazy from doorkeep.cli.config_file import edit_config_file


@click.command("remove")
@click.argument("name")
@destination_options
def remove_server(name: str, project: bool, config: str | None) -> None:
    """Remove a server. The rest of the file is not changed."""
    with edit_config_file(project, config) as editor:
        if name not in editor.server_sections:
            hint = format_suggestion(name, editor.server_sections)
            if not project and not config:
                hint += " For a project's file, add --project."
            raise UsageError(f"{editor.path} has no server '{name}'.{hint}")
        editor.remove_server(name)
    click.echo(to_single_line(f"Removed {name}."))
