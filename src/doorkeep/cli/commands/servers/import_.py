"""`doorkeep servers import`."""

import sys
from pathlib import Path

import click

from doorkeep.cli.options import FILE, destination_options
from doorkeep.cli.ui.output import print_status
from doorkeep.errors import UsageError
lazy from doorkeep.cli.config_file import edit_config_file
lazy from doorkeep.cli.ui.imports import import_discovered_files, print_import_result
lazy from doorkeep.config import directories
lazy from doorkeep.config.dialects import DIALECTS, find_foreign_configs
lazy from doorkeep.config.reading import Document, read_document, read_text
lazy from doorkeep.config.settings import resolve_path
lazy from doorkeep.server_import import import_servers, parse_server_snippet


@click.command("import")
@click.argument("file", type=FILE, required=False)
@click.option("-y", "--yes", "assume_yes", is_flag=True, help="Import the working directory's files without a prompt.")
@destination_options
def import_host_servers(file: str | None, assume_yes: bool, project: bool, config: str | None) -> None:
    """Copy the servers of another host as untrusted, from FILE or from every file that is found.

    With - for FILE, paste the JSON block from a server's README.
    """
    cwd = directories.get_working_directory()
    with edit_config_file(project, config) as editor:
        if file:
            document = _read_pasted_document() if file == "-" else read_document(resolve_path(cwd, file))
            result = import_servers(editor, document)
            print_import_result(result)
            added_names = result.added_names
        elif hosts_by_path := find_foreign_configs(cwd):
            added_names = import_discovered_files(editor, hosts_by_path, assume_yes=assume_yes)
        else:
            host_names = ", ".join(dict.fromkeys(dialect.host for dialect in DIALECTS))
            raise UsageError(
                f"No configuration file was found for {host_names}. "
                "Pass one, or - for stdin: doorkeep servers import FILE"
            )
    if added_names:
        click.echo(f"Imported {len(added_names)}. Check them with `doorkeep doctor`.")
    else:
        click.echo("Nothing was imported.")


def _read_pasted_document() -> Document:
    if sys.stdin.isatty():
        print_status("Paste the JSON, then press Enter and Ctrl-D.")
    display_path = Path("stdin")
    return parse_server_snippet(read_text(display_path, 0), display_path)
