"""Measures one decision among 1,000 rules, including the lookup of grants.

The call matches no rule, which is the worst case.
"""

import os
import statistics
import tempfile
import time

import anyio

from doorkeep import Host
from doorkeep.calls import Tool

RULE_COUNT = 1000
SAMPLE_COUNT = 2000
VERDICTS = ("allow", "ask", "deny")

# For each kind of matcher: a function from a rule's index to its matcher, and a similar value that matches no rule.
MATCHER_CASES = {
    "equals": (lambda index: {"equals": f"value-{index}"}, "value-x"),
    "matches": (lambda index: {"matches": f"TEAM{index}-*"}, "TEAM1000-7"),
    "host": (lambda index: {"host": f"*.site{index}.example"}, "https://www.site1000.example/page"),
    "under": (lambda index: {"under": f"directory{index}"}, "directory1000/file.txt"),
    "matches *…": (lambda index: {"matches": f"*.ext{index}"}, "file.other"),
    "min, max": (lambda index: {"min": index, "max": index}, RULE_COUNT),
}


def build_rules(build_matcher, tool_count):
    rules = []
    for index in range(RULE_COUNT):
        verdict = VERDICTS[index % len(VERDICTS)]
        rules.append({verdict: f"tool{index % tool_count}", "when": {"argument": build_matcher(index)}})
    return rules


async def measure_decision(label, rules, argument_value):
    tool = Tool("server", "tool0", {"name": "tool0"})
    host = Host.from_config({"servers": {"server": {"command": "never-started", "rules": rules}}})
    durations_ms = []
    for _ in range(SAMPLE_COUNT + 1):
        start_time = time.perf_counter()
        decision = host._registry.explain_call(tool, {"argument": argument_value, "note": "Some text."})
        durations_ms.append((time.perf_counter() - start_time) * 1000)
        assert decision.verdict == "ask" and decision.grantable
    await host.close()
    first_call_ms = durations_ms.pop(0)
    print(f"{label:24} median {statistics.median(durations_ms):.3f} ms, first call {first_call_ms:.0f} ms")


async def main():
    for distribution, tool_count in (("100 tools", 100), ("one tool", 1)):
        for matcher_kind, (build_matcher, argument_value) in MATCHER_CASES.items():
            rules = build_rules(build_matcher, tool_count)
            await measure_decision(f"{distribution}, {matcher_kind}", rules, argument_value)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home_directory:
        os.environ["DOORKEEP_HOME"] = home_directory
        os.chdir(home_directory)
        anyio.run(main)
