"""The official client conformance suite, in a network namespace: its mock servers listen on every interface."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

pytestmark = pytest.mark.real_servers

# The expected error message of each scenario that must fail. All other scenarios must finish without an error.
EXPECTED_ERRORS = {
    "auth/scope-retry-limit": "rejects this account",
    "auth/resource-mismatch": "different resource",
    "auth/metadata-issuer-mismatch": "different issuer",
    "auth/iss-supported-missing": "no iss parameter",
    "auth/iss-wrong-issuer": "iss is not",
    "auth/iss-unexpected": "iss is not",
    "auth/iss-normalized": "iss is not",
}


@pytest.mark.parametrize(("revision", "scenario_count"), [("2025-11-25", 18), ("2026-07-28", 32)])
def test_every_required_scenario_passes(tmp_path, revision, scenario_count):
    package = Path(shutil.which("conformance")).resolve().parents[1]
    required_names = YAML(typ="safe").load(package / "requirements" / f"{revision}.yaml")["client"]
    namespace_argv = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--unshare-pid", "--die-with-parent"]
    process = subprocess.run(
        [*namespace_argv, sys.executable, Path(__file__).with_name("suite.py"), revision, tmp_path],
        env={name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")},
        capture_output=True,
        text=True,
        timeout=600,
    )
    passed_names = re.findall(r"^✓ (\S+): [1-9]\d* passed, 0 failed$", process.stdout, re.MULTILINE)
    assert [name for name in required_names if name not in passed_names] == [], process.stdout + process.stderr[-3000:]
    assert (len(required_names), process.returncode) == (scenario_count, 0)

    # When it runs several scenarios, the suite ignores each client's exit status.
    errors = json.loads((tmp_path / "errors.json").read_text())
    for name in required_names:
        if name in EXPECTED_ERRORS:
            assert EXPECTED_ERRORS[name] in errors[name], (name, errors[name])
        else:
            assert not errors[name], (name, errors[name])
