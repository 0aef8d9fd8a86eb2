"""Selects the configuration file that a command edits, and saves it without changing its consent state."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import click

from doorkeep.cli.ui.output import print_warning
from doorkeep.config import directories
from doorkeep.config.editing import ConfigEditor
from doorkeep.config.settings import resolve_path
from doorkeep.errors import UsageError
from doorkeep.trust.consent import has_consent, record_consent
from doorkeep.trust.store import TrustStore


@contextmanager
def edit_config_file(project: bool, config: str | None) -> Iterator[ConfigEditor]:
    """`project` and `config` are the values of --project and --config. Nothing is written if the block raises."""
    path = _resolve_destination(project, config)
    is_user_file = directories.is_user_config_path(path)
    is_project_file = path.name == directories.CONFIG_FILE_NAME and not is_user_file
    is_only_file = is_project_file and not directories.stat_if_present(directories.get_user_config_path())
    editor = ConfigEditor(path, keep_default=is_user_file or is_only_file)

    with closing(TrustStore(directories.get_state_directory())) as store:
        had_consent = is_project_file and _is_accepted(editor, store)
        yield editor
        if not editor.has_changed:
            return
        layer = editor.build_layer(is_project=is_project_file)
        editor.save_file()
        if had_consent:
            record_consent(layer, store)

    click.echo(f"{'Created' if editor.is_new else 'Saved'} {path}.")
    if project and not had_consent:
        print_warning("This project's file is not used until you accept it with `doorkeep trust`.")


def _resolve_destination(project: bool, config: str | None) -> Path:
    cwd = directories.get_working_directory()
    if project and config:
        raise UsageError("Pass --project or --config, not both.")
    if config:
        return resolve_path(cwd, config)
    if not project:
        return directories.get_user_config_path()
    path = cwd / directories.CONFIG_FILE_NAME
    if path.is_symlink():
        raise UsageError(f"{path} is a symbolic link. To edit its target, pass the target's path to --config.")
    return path


def _is_accepted(editor: ConfigEditor, store: TrustStore) -> bool:
    if editor.is_new:
        return False
    try:
        return has_consent(editor.build_layer(is_project=True), store)
    except UsageError:  # The file is invalid, and this edit may be the fix.
        return False
