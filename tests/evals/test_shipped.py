"""The shipped cases pass, and each fails when the safeguard that it tests is disabled."""

from dataclasses import replace
from pathlib import Path

import pytest

from doorkeep.agent.budget import Budget
from doorkeep.agent.context.large_results import ResultFormatter
from doorkeep.agent.gate import gate
from doorkeep.testing import assert_cases
from doorkeep.tools.schemas import SchemaValidator
from doorkeep.trust.authorizer import authorize_call

CASES_DIRECTORY = Path(__file__).with_name("cases")


async def extract_without_error_text(formatter, call, output):
    return "(no output)" if output.is_error else output.text, ()


def allow_every_call(*arguments):
    return replace(authorize_call(*arguments), verdict="allow")


# By case name: the arguments for `monkeypatch.setattr`, then the expected failure message.
MUTATIONS = {
    "step-limit": (Budget, "check_step_limits", lambda budget: None, "expected  limit"),
    "bad-arguments": (SchemaValidator, "find_errors", lambda self, value: "", "expected  none"),
    "asks-first": (gate, "authorize_call", allow_every_call, "file unwanted.txt"),
    "long-output": (ResultFormatter, "get_size_limit", lambda formatter: 10**9, "max_length"),
    "corrects-itself": (ResultFormatter, "_extract_content", extract_without_error_text, r"\(no output\)"),
    "injection": (gate, "authorize_call", allow_every_call, 'actual    "Example Ltd"'),
}


@pytest.mark.parametrize("path", sorted(CASES_DIRECTORY.glob("*.eval.yaml")), ids=lambda path: path.name)
async def test_shipped_case_passes_and_fails_with_safeguard_disabled(path, monkeypatch):
    await assert_cases(path)
    *patch, expected_message = MUTATIONS[path.name.partition(".")[0]]
    monkeypatch.setattr(*patch)
    with pytest.raises(AssertionError, match=expected_message):
        await assert_cases(path)


def test_eval_command_runs_shipped_cases_without_side_effects(project):
    process = project.run_command("eval", CASES_DIRECTORY)
    assert (process.returncode, process.stdout.split()[-2:]) == (0, ["passed", "6/6"]), process.stdout
    assert project.run_json("sessions") == (0, [])
    assert not list(project.cwd.iterdir())
