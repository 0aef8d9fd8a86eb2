"""A built-in tool is authorized according to its declared effects."""

import pytest

from doorkeep import Host
from doorkeep.agent.builtin.definition import define_builtin_tool
from doorkeep.calls import Effects
from doorkeep.config.secrets import MASK
from support.decisions import decide_call


@pytest.mark.parametrize(
    ("read_only", "forwards_arguments", "text", "expected"),
    [
        (True, True, "plain", ("allow", "read-only tool")),
        (True, True, f"key={MASK}", ("deny", "holds a secret")),
        (True, True, "https://example.com/a", ("ask", "reaches outside")),
        (True, False, f"key={MASK}", ("allow", "read-only tool")),
        (False, False, "plain", ("ask", "not marked read-only")),
        (False, True, "plain", ("ask", "not marked read-only")),
        (False, True, f"key={MASK}", ("deny", "holds a secret")),
    ],
)
def test_declared_effects_determine_decision(tmp_path, read_only, forwards_arguments, text, expected):
    effects = Effects(read_only=read_only, forwards_arguments=forwards_arguments)
    tool = define_builtin_tool("example", "An example tool.", {"type": "object"}, effects, run=None).tool
    policy = Host.from_config({}, cwd=tmp_path)._registry.policies[tool.server]
    decision = decide_call(policy, tool, {"text": text})
    assert tool.server == "doorkeep"
    assert (decision.verdict, decision.reason_code) == expected
