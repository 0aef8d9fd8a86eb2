"""`doorkeep grants` and its subcommands."""

from contextlib import closing

import click

from doorkeep.cli.options import json_option
from doorkeep.cli.ui.output import print_json, print_status, print_warning
from doorkeep.errors import UsageError
from doorkeep.text import to_single_line
lazy from doorkeep.config import directories
lazy from doorkeep.trust.grants import encode_grant
lazy from doorkeep.trust.store import TrustStore


@click.group("grants", invoke_without_command=True)
@json_option
@click.pass_context
def manage_grants(context: click.Context, as_json: bool) -> None:
    """List and revoke your persistent approvals."""
    if not context.invoked_subcommand:
        context.invoke(list_grants, as_json=as_json)


@manage_grants.command("list")
@json_option
def list_grants(as_json: bool) -> None:
    """List the grants of every project."""
    with closing(TrustStore(directories.get_state_directory())) as store:
        grants = store.list_grants()
    if as_json:
        print_json([{"id": grant.id, **encode_grant(grant)} for grant in grants])
        return
    for grant in grants:
        click.echo(to_single_line(f"{grant.id}  {grant.label}  (in {grant.project})"))
    if not grants:
        print_status("There are no grants.")


@manage_grants.command("revoke")
@click.argument("grant_ids", nargs=-1, metavar="[ID]...")
@click.option("--all", "revoke_all", is_flag=True, help="Revoke every grant.")
def revoke_grants(grant_ids: tuple[str, ...], revoke_all: bool) -> int:
    """Revoke grants. A running host asks for approval again from its next call."""
    if not grant_ids and not revoke_all:
        raise UsageError("Pass the ids of the grants to revoke, or --all. `doorkeep grants` lists them.")
    exit_code = 0
    with closing(TrustStore(directories.get_state_directory())) as store:
        for grant_id in grant_ids or [grant.id for grant in store.list_grants()]:
            if not store.revoke_grant(grant_id):
                print_warning(f"There is no grant {grant_id}. `doorkeep grants` lists them.")
                exit_code = 2
    return exit_code
