"""Loads the configuration for a command, and prints its warnings."""

from pathlib import Path

from doorkeep.cli.ui.output import print_warning
lazy from doorkeep.config.layer import Layer
lazy from doorkeep.config.settings import Settings, load_settings


def load_cli_settings(config: str | None, cwd: Path | None = None, *, allow_unset: bool = False) -> Settings:
    settings = load_settings(config, cwd, allow_unset=allow_unset)
    for note in settings.notes:
        print_warning(note)
    return settings


def warn_unset_variables(layer: Layer) -> None:
    for variable in dict.fromkeys(layer.unset_variables):
        print_warning(f"{variable} is not set. Export it, or put it in {layer.path.parent / '.env'}.")
