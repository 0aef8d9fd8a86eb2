"""Test helpers for programs that use doorkeep. They require no test framework."""

from collections.abc import AsyncGenerator, Sequence
from os import PathLike
from pathlib import Path

from doorkeep.evals import report
from doorkeep.evals.cases import load_cases
from doorkeep.evals.runner import plan_trials, run_trials
from doorkeep.messages import JSONObject
from doorkeep.models import scripted
from doorkeep.models.client import Request, StreamEvent

__all__ = ["ScriptedModel", "assert_cases"]


class ScriptedModel(scripted.ScriptedModel):
    """A `model` for a host or a run. It returns `replies` in order, and records each request in `requests`."""

    def __init__(self, replies: Sequence[str | JSONObject]) -> None:
        super().__init__(replies)
        self.requests: list[Request] = []

    def stream(self, request: Request) -> AsyncGenerator[StreamEvent]:
        self.requests.append(request)
        return super().stream(request)


async def assert_cases(*paths: str | PathLike[str], config: str | None = None) -> None:
    """Run the cases like `doorkeep eval`. On failure, raise `AssertionError` with the expected and actual values."""
    cases = load_cases([Path(path) for path in paths])
    trials = plan_trials(cases, config)
    await run_trials(trials)
    lines: list[str] = []
    for row in report.build_rows(trials):
        if row["failures"]:
            lines += report.explain_failures(row)
    if lines:
        raise AssertionError("\n".join(lines))
