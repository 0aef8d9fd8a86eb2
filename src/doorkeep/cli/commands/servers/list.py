"""`doorkeep servers list`."""

from contextlib import closing
from typing import Any

import click

from doorkeep.cli.options import config_option, json_option
from doorkeep.cli.ui.output import print_json, print_warning
from doorkeep.text import to_single_line
lazy from doorkeep.cli.settings import load_cli_settings, warn_unset_variables
lazy from doorkeep.config import directories
lazy from doorkeep.config.launch import describe_launch
lazy from doorkeep.config.settings import Settings
lazy from doorkeep.configured_servers import describe_missing_servers, get_confinement
lazy from doorkeep.trust.consent import has_consent
lazy from doorkeep.trust.store import TrustStore


@click.command("list")
@config_option
@json_option
def list_servers(config: str | None, as_json: bool) -> None:
    """List the servers, with their trust and confinement. None is started."""
    settings = load_cli_settings(config, allow_unset=True)
    with closing(TrustStore(directories.get_state_directory())) as store:
        unaccepted_layers = [layer for layer in settings.layers if not has_consent(layer, store)]
    rows: list[dict[str, Any]] = [
        {
            "server": name,
            "trust": "trusted" if server.is_trusted else "untrusted",
            "confined": get_confinement(server) == "confined",
            "enabled": server.enabled,
            "accepted": not any(name in layer.config.servers for layer in unaccepted_layers),
            "launch": describe_launch(server, settings).description,
            "origin": server.origin or None,
        }
        for name, server in settings.config.servers.items()
    ]
    if as_json:
        print_json(rows)
    else:
        _print_server_table(rows, settings)
    for layer in unaccepted_layers:
        print_warning(f"{layer.path} is not used until you accept it with `doorkeep trust`.")
    for layer in settings.layers:
        warn_unset_variables(layer)
    if not rows:
        print_warning(describe_missing_servers(settings))


def _print_server_table(rows: list[dict[str, Any]], settings: Settings) -> None:
    name_width = max((len(to_single_line(row["server"])) for row in rows), default=0)
    for row in rows:
        name = to_single_line(row["server"])
        confinement = get_confinement(settings.config.servers[row["server"]])
        click.echo(f"{name:{name_width}}  {_format_state(row):12}  {confinement:10}  {to_single_line(row['launch'])}")


def _format_state(row: dict[str, Any]) -> str:
    if not row["accepted"]:
        return "not accepted"
    return str(row["trust"]) if row["enabled"] else "off"
