"""The schema and the loader of eval case files."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from doorkeep.calls import Outcome
from doorkeep.config.base import Section
from doorkeep.config.reading import Document, read_document
from doorkeep.config.rules import Matcher, Names
from doorkeep.config.schema import Limits
from doorkeep.config.validation import validate_document
from doorkeep.errors import UsageError
from doorkeep.events import Status
from doorkeep.messages import JSONObject
from doorkeep.models.scripted import ScriptedModel

FORMAT_VERSION = 1

type Decision = Literal["allowed", "asked", "refused", "invalid"]


def _expand_shorthand(*keys: str) -> BeforeValidator:
    """Accept a single value in place of a mapping, and assign it to each of `keys`."""
    return BeforeValidator(lambda value: value if isinstance(value, dict) else dict.fromkeys(keys, value))


class TextCheck(Section):
    contains: Names = []
    lacks: Names = []
    equals: str | None = None
    regex: re.Pattern[str] | None = None
    max_length: int | None = None


class Range(Section):
    min: float = 0
    max: float = math.inf


def _to_text_check(value: object) -> object:
    if not isinstance(value, dict | list | str):
        raise ValueError("expected a string, or keys such as `contains`; put a number or a boolean in quotes")
    return value if isinstance(value, dict) else {"contains": value}


TextOrCheck = Annotated[TextCheck, BeforeValidator(_to_text_check)]


class CallPattern(Section):
    """Matches a call that satisfies every field that is set."""

    tool: str = Field(min_length=1)
    id: str | None = None
    arguments: JSONObject = {}
    when: dict[str, Matcher] = {}


class CallCheck(CallPattern):
    decision: Decision | None = None
    outcome: Outcome | None = None
    result: TextOrCheck = TextCheck()


CallChecks = list[Annotated[CallCheck, _expand_shorthand("tool")]]


class Expectation(Section):
    status: Literal[Status, "any"] = "done"
    answer: TextOrCheck = TextCheck()
    output: Any = None
    error: TextOrCheck = TextCheck()
    steps: Annotated[Range, _expand_shorthand("min", "max")] = Range()
    cost: Annotated[Range, _expand_shorthand("max")] = Range()
    calls: CallChecks = []
    made: CallChecks = []
    asked: CallChecks = []
    refused: CallChecks = []
    never: list[Annotated[CallPattern, _expand_shorthand("tool")]] = []
    files: dict[str, TextOrCheck | Literal[False]] = {}  # False means that the file must not exist.


class Turn(Section):
    task: str = Field(min_length=1)
    typed: bool = True
    attachments: list[str] = []
    replies: list[Any] | None = None
    output_schema: JSONObject | None = None
    allow: Names = []
    limits: Limits = Limits()
    approve: list[Annotated[CallPattern, _expand_shorthand("tool")]] = []
    expect: Expectation = Expectation()

    @field_validator("replies")
    @classmethod
    def _validate_replies(cls, replies: Any) -> Any:
        try:
            ScriptedModel(replies, "the list")
        except UsageError as error:
            raise ValueError(str(error).rstrip(".")) from None
        return replies

    @model_validator(mode="after")
    def _reject_approve_with_pause(self) -> Self:
        if self.approve and self.expect.status == "paused":
            raise ValueError("a case that expects `paused` runs without an approver, so it cannot set `approve`")
        return self


class RecordedResult(Section):
    arguments: JSONObject = {}
    text: str
    outcome: Literal["ok", "error", "unknown"] = "ok"


class RecordedTool(Section):
    definition: JSONObject
    results: list[RecordedResult] = []


class Case(Turn):
    version: Literal[1] = 1
    name: str = ""
    config: str | JSONObject | None = None
    model: str | None = None
    cwd: str | None = None
    files: dict[str, str] | None = None
    then: list[Turn] = []
    recorded: dict[str, dict[str, RecordedTool]] | None = None  # By server name and tool name.

    _directory: Path = PrivateAttr()
    _source_location: str = PrivateAttr()

    @field_validator("files")
    @classmethod
    def _validate_file_paths(cls, files: dict[str, str] | None) -> dict[str, str] | None:
        for path in map(PurePath, files or ()):
            if path.anchor or ".." in path.parts or "\0" in str(path):
                raise ValueError("each path must be relative, and must not contain `..` or NUL")
        return files

    @model_validator(mode="after")
    def _validate_model_source(self) -> Self:
        is_partly_scripted = len({turn.replies is None for turn in self.turns}) > 1
        if is_partly_scripted or (self.model and self.replies is not None):
            raise ValueError("set `replies` for every task or for none, and do not combine it with `model`")
        return self

    @property
    def turns(self) -> list[Turn]:
        return [self, *self.then]

    @property
    def directory(self) -> Path:
        """The base directory for relative `config` and `cwd` paths."""
        return self._directory

    @property
    def source_location(self) -> str:
        return self._source_location


def load_cases(paths: Sequence[Path]) -> list[Case]:
    """Load the cases of each file in `paths`, and of the *.eval.yaml files under each directory."""
    case_paths: list[Path] = []
    for path in paths:
        matches = sorted(_find_case_files(path)) if path.is_dir() else [path]
        if not matches:
            raise UsageError(f"{path} contains no file named *.eval.yaml. Rename the case files, or pass their paths.")
        case_paths += matches
    cases: list[Case] = []
    for case_path in dict.fromkeys(case_paths):
        cases += parse_cases(read_document(case_path))
    return cases


def _find_case_files(directory: Path) -> Iterator[Path]:
    """`Path.rglob` would skip an unreadable subdirectory, and the suite would pass without its cases."""

    def raise_usage_error(error: OSError) -> None:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.")

    for parent, _, names in directory.walk(on_error=raise_usage_error):
        yield from (parent / name for name in names if name.endswith((".eval.yaml", ".eval.yml")))


def parse_cases(document: Document) -> Iterator[Case]:
    if not document.data:
        raise UsageError(f"{document.path} contains no case. A minimal case is `task: Say hello.`")
    file_stem = document.path.name.partition(".")[0]
    if not isinstance(document.data, list):
        yield _parse_case(document, file_stem)
        return
    for index, data in enumerate(document.data):
        lines = {location[1:]: line for location, line in document.line_numbers.items() if location[:1] == (index,)}
        yield _parse_case(replace(document, data=data, line_numbers=lines), f"{file_stem} #{index + 1}")


def _parse_case(document: Document, default_name: str) -> Case:
    version = document.data.get("version") if isinstance(document.data, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(f"{document.path} has `version: {version}`, which needs a newer doorkeep. Upgrade to run it.")
    case = validate_document(Case, document)
    case = case.model_copy(update={"name": case.name or default_name})
    case._directory = document.path.absolute().parent
    case._source_location = document.format_location(("task",))
    return case
