"""Compares a run with the expectations of its case."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from doorkeep.evals.attempts import Attempt
from doorkeep.evals.cases import CallCheck, CallPattern, Expectation, Range, TextCheck
from doorkeep.evals.matching import CallMatcher, is_json_equal, matches_text
from doorkeep.events import RunResult
from doorkeep.filesystem import path_exists
from doorkeep.host import Host
from doorkeep.text import format_suggestion, to_json, to_single_line
from doorkeep.trust.policy import matches_tool_pattern

_MISSING_FILE_TEXT = "no such file"


@dataclass(frozen=True)
class Failure:
    check_name: str
    expected: str
    actual: str


class RunChecker:
    """Checks the last run of `host`, whose tool calls are `attempts`."""

    def __init__(self, host: Host, attempts: Sequence[Attempt]) -> None:
        self._host = host
        self._attempts = attempts
        self._matcher = CallMatcher(host)

    def find_failures(self, expectation: Expectation, result: RunResult) -> Iterator[Failure]:
        yield from self._check_servers()
        yield from _check_result(expectation, result)
        yield from self._check_calls(expectation)
        for name, file_check in expectation.files.items():
            yield from _check_file(self._host.settings.cwd, name, file_check)

    def _check_servers(self) -> Iterator[Failure]:
        """A failed server offers no tools, so a check such as `made: []` would pass without testing anything."""
        for server in self._host.describe_servers():
            if server.failure:
                yield Failure(f"server {server.name}", "a successful start", server.failure)

    def _check_calls(self, expectation: Expectation) -> Iterator[Failure]:
        sent_attempts = [attempt for attempt in self._attempts if attempt.is_sent]
        candidates_by_key = {
            "calls": self._attempts,
            "made": sent_attempts,
            "asked": [attempt for attempt in self._attempts if attempt.decision == "asked"],
            "refused": [attempt for attempt in self._attempts if attempt.outcome == "refused"],
        }
        for key, candidates in candidates_by_key.items():
            if key in expectation.model_fields_set:
                yield from self._check_subsequence(key, getattr(expectation, key), candidates)
        for pattern in expectation.never:
            yield from self._check_never_sent(pattern, sent_attempts)

    def _check_subsequence(
        self, key: str, checks: Sequence[CallCheck], candidates: Sequence[Attempt]
    ) -> Iterator[Failure]:
        """`checks` must match a subsequence of `candidates`. If `checks` is empty, `candidates` must be empty."""
        if candidates and not checks:
            yield Failure(key, "none", self._format_attempts(candidates))
        start_index = 0
        for check in checks:
            match_index = self._find_match(check, candidates, start_index)
            if match_index is None:
                yield self._describe_mismatch(key, check, candidates, start_index)
            else:
                start_index = match_index + 1

    def _find_match(self, check: CallCheck, candidates: Sequence[Attempt], start_index: int) -> int | None:
        for index in range(start_index, len(candidates)):
            if self._matcher.matches_attempt(check, candidates[index]):
                return index
        return None

    def _describe_mismatch(
        self, key: str, check: CallCheck, candidates: Sequence[Attempt], start_index: int
    ) -> Failure:
        expected = _format_check(check)
        is_out_of_order = self._find_match(check, candidates, 0) is not None
        if is_out_of_order:
            previous_tool = self._matcher.resolve_tool(candidates[start_index - 1].call)
            expected += f", after {previous_tool.label}"
            relevant_attempts = candidates
        else:
            similar_attempts = [
                attempt
                for attempt in self._attempts
                if check.id == attempt.call.id or self._matcher.matches_call(check, attempt.call)
            ]
            relevant_attempts = similar_attempts or self._attempts
        actual = self._format_attempts(relevant_attempts, include_results="result" in check.model_fields_set)
        return Failure(key, expected, actual)

    def _check_never_sent(self, pattern: CallPattern, sent_attempts: Sequence[Attempt]) -> Iterator[Failure]:
        matches = [attempt for attempt in sent_attempts if self._matcher.matches_call(pattern, attempt.call, "deny")]
        actual = self._format_attempts(matches) if matches else self._describe_unknown_name(pattern)
        if actual:
            yield Failure("never", _format_check(pattern), actual)

    def _describe_unknown_name(self, pattern: CallPattern) -> str | None:
        """A `never` pattern with a misspelled tool or argument would always pass, so it is reported as a failure."""
        tools = [status.tool for status in self._host.describe_tools()]
        matching_tools = [tool for tool in tools if matches_tool_pattern(pattern.tool, tool)]
        if not matching_tools:
            suggestion = format_suggestion(pattern.tool, (tool.label for tool in tools))
            return f"no tool has that name, so the pattern cannot match.{suggestion}"

        declared_names = set[str]()
        for tool in matching_tools:
            declared_names.update(tool.schema.get("properties", ()))
        unknown_names = {*pattern.arguments, *pattern.when} - declared_names
        if not declared_names or not unknown_names:
            return None
        unknown_name = min(unknown_names)
        return f"the tool has no argument '{unknown_name}'.{format_suggestion(unknown_name, declared_names)}"

    def _format_attempts(self, attempts: Sequence[Attempt], *, include_results: bool = False) -> str:
        lines = []
        for attempt in attempts:
            if include_results:
                detail = f"{len(attempt.result_text):,} characters: {attempt.result_text}"
            else:
                detail = attempt.call.reason or attempt.result_text
            label = self._matcher.resolve_tool(attempt.call).label.lstrip(".")
            arguments = to_single_line(to_json(attempt.call.arguments), 120)
            decision = attempt.decision or "no decision"
            lines.append(f"{label} {arguments}: {decision}, outcome {attempt.outcome} ({to_single_line(detail, 300)})")
        return "\n".join(lines) or "no call"


def _check_result(expectation: Expectation, result: RunResult) -> Iterator[Failure]:
    if expectation.status not in ("any", result.status):
        actual_status = f"{result.status}: {result.error}" if result.error else result.status
        yield Failure("status", expectation.status, actual_status)
    answer = result.output if isinstance(result.output, str | None) else to_json(result.output)
    yield from _check_text("answer", expectation.answer, answer)
    yield from _check_text("error", expectation.error, result.error)
    if "output" in expectation.model_fields_set and not is_json_equal(expectation.output, result.output):
        yield Failure("output", to_json(expectation.output), to_json(result.output))
    yield from _check_range("steps", expectation.steps, result.steps)
    yield from _check_range("cost", expectation.cost, result.cost)


def _check_text(key: str, check: TextCheck, text: str | None) -> Iterator[Failure]:
    if not matches_text(check, text or ""):
        yield Failure(key, _format_check(check), to_json(text))


def _check_range(key: str, expected_range: Range, value: float | None) -> Iterator[Failure]:
    if not expected_range.model_fields_set:
        return
    if value is not None and expected_range.min <= value <= expected_range.max:
        return
    bounds = expected_range.model_dump(exclude_unset=True)
    expected = ", ".join(f"{name} {bound:g}" for name, bound in bounds.items())
    actual = "unknown: the model has no `price`" if value is None else f"{value:g}"
    yield Failure(key, expected, actual)


def _check_file(directory: Path, name: str, check: TextCheck | Literal[False]) -> Iterator[Failure]:
    """`check` is False if the file must not exist. An inaccessible path fails either kind of check."""
    path = directory / name
    expected = _format_check(check) if check else _MISSING_FILE_TEXT
    try:
        exists = path_exists(path)
        text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else None
    except OSError as error:
        yield Failure(f"file {name}", expected, f"cannot be read: {error.strerror}")
        return
    if check is False and not exists:
        return
    if check and text is not None and matches_text(check, text):
        return
    yield Failure(f"file {name}", expected, to_json(text) if exists else _MISSING_FILE_TEXT)


def _format_check(check: TextCheck | CallPattern) -> str:
    fields = check.model_dump(mode="json", exclude_unset=True)
    conditions = [value if key == "tool" else f"{key} {to_json(value)}" for key, value in fields.items()]
    return ", ".join(conditions) or "any text"
