"""Command groups with custom argument parsing."""

from collections import Counter

import click

from doorkeep.errors import UsageError


class DefaultListGroup(click.Group):
    """Runs the `list` subcommand if the arguments name no subcommand."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        has_no_subcommand = not args or (args[0].startswith("-") and args[0] not in context.help_option_names)
        if has_no_subcommand and not context.resilient_parsing:
            args = ["list", *args]
        return super().parse_args(context, args)


class RootGroup(click.Group):
    """Rejects a repeated single-valued option of any command. Click would silently use the last value."""

    def resolve_command(
        self, context: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, command_args = super().resolve_command(context, args)
        if command and not context.resilient_parsing:
            _reject_repeated_options(command, command_args)
        return name, command, command_args


def _reject_repeated_options(command: click.Command, args: list[str]) -> None:
    if isinstance(command, click.Group) and args and args[0] in command.commands:
        return _reject_repeated_options(command.commands[args[0]], args[1:])
    if isinstance(command, DefaultListGroup):
        return _reject_repeated_options(command.commands["list"], args)
    context = click.Context(command, resilient_parsing=True, **command.context_settings)
    _, _, occurrences = command.make_parser(context).parse_args(list(args))
    for option, count in Counter(occurrences).items():
        if count > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag or option.count):
            option_name = max(option.opts, key=len)
            raise UsageError(f"{option_name} takes one value, but was given {count} times. Pass it once.")
