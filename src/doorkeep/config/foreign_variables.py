"""Converts another host's variable references to doorkeep's `${NAME}` syntax."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

type VariableSyntax = Literal["braces", "bare", "opencode", "none"]


def build_variable_name(*parts: str) -> str:
    return re.sub(r"[^A-Z0-9]+", "_", "_".join(parts).upper()).strip("_")


@dataclass
class VariableConverter:
    syntax: VariableSyntax
    inputs: Sequence[Any]  # The `inputs` of a VS Code file.
    find_workspace: Callable[[], Path | None]

    def convert_value(self, value: Any, report_note: Callable[[str], None]) -> Any:
        """Convert every string in `value`. `report_note` is called for each input that becomes a variable."""
        if isinstance(value, dict):
            return {key: self.convert_value(item, report_note) for key, item in value.items() if item is not None}
        if isinstance(value, list):
            return [self.convert_value(item, report_note) for item in value]
        if not isinstance(value, str):
            return value
        match self.syntax:
            case "none":
                return value.replace("${", "$${")
            case "bare":
                value = re.sub(r"\$([A-Za-z_]\w*)", r"${\1}", value)
            case "opencode":
                value = re.sub(r"(?<!\$)\{((?:env|file):[^{}]+)\}", r"${\1}", value)
        return re.sub(r"(?<!\$)\$\{([^{}]+)\}", lambda match: self._convert_reference(match, report_note), value)

    def _convert_reference(self, reference: re.Match[str], report_note: Callable[[str], None]) -> str:
        match reference[1].split(":", 1):
            case ["env", name]:
                return f"${{{name}}}"
            case ["input", input_id] if not input_id.startswith("-"):
                return self._convert_input(input_id, report_note)
            case ["workspaceFolder" | "workspaceRoot"]:
                return str(self.find_workspace() or ".")
            case ["userHome"]:
                return str(Path.home())
            case ["pathSeparator" | "/"]:
                return os.sep
        return reference[0]

    def _convert_input(self, input_id: str, report_note: Callable[[str], None]) -> str:
        definition = self._find_input_definition(input_id)
        suffix = "secret" if definition.get("password") else ""
        variable = build_variable_name("input", input_id, suffix)
        report_note(f"the input '{input_id}' is not prompted for. It is read from the variable {variable}.")
        if "default" in definition:
            return f"${{{variable}:-{definition['default']}}}"
        return f"${{{variable}}}"

    def _find_input_definition(self, input_id: str) -> dict[str, Any]:
        for definition in self.inputs:
            if isinstance(definition, dict) and definition.get("id") == input_id:
                return definition
        return {}
