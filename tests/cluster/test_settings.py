"""The `cluster` configuration section. These tests do not require the `cluster` extra."""

import json
import sys

import pytest

from doorkeep.cluster import open_cluster
from doorkeep.config.settings import load_settings
from doorkeep.errors import NotAccepted, UsageError
from doorkeep.trust.consent import describe_project, has_consent, record_consent
from doorkeep.trust.store import TrustStore

CLUSTER_SECTION = {"database": "postgresql://me@127.0.0.1:1/runs", "temporal": "127.0.0.1:1"}


def load_project_settings(directory, dotenv="", **changes):
    (directory / "doorkeep.yaml").write_text(json.dumps({"cluster": CLUSTER_SECTION | changes}))
    (directory / ".env").write_text(dotenv)
    return load_settings(None, directory)


@pytest.mark.parametrize(
    ("changes", "expected_error"),
    [
        ({"database": "postgresql://me:hunter2@db/runs"}, "remove the password from"),
        ({"database": "postgresql://me:a/b@hunter2@db/runs"}, "remove the password from"),
        ({"database": "postgresql://db/runs?password=hunter2"}, "remove the password from"),
        ({"database": "host=db password=hunter2"}, "expected an address like"),
        ({"temporal": "http://me:hunter2@host"}, "expected HOST:PORT"),
    ],
)
def test_invalid_address_is_rejected_without_quoting_it(changes, expected_error):
    with pytest.raises(UsageError, match=expected_error) as error_info:
        load_settings({"cluster": CLUSTER_SECTION | changes})
    assert "hunter2" not in str(error_info.value)


def test_password_and_api_key_are_masked():
    settings = load_settings({"cluster": CLUSTER_SECTION | {"password": "marmalade", "api_key": "gooseberry"}})
    display_text = settings.secrets.mask_text("marmalade gooseberry") + repr(settings.config)
    assert "marmalade" not in display_text
    assert "gooseberry" not in display_text


def test_consent_shows_database_url_and_survives_password_rotation(tmp_path):
    trust_store = TrustStore(tmp_path / "state")
    [layer] = load_project_settings(tmp_path, "DB=short", password="${DB}").layers
    display_text = repr(describe_project(layer))
    assert f"APPROVALS from, {CLUSTER_SECTION['database']}" in display_text
    assert "$DB" in display_text
    assert "short" not in display_text
    record_consent(layer, trust_store)

    def is_consent_valid(dotenv, **changes):
        return has_consent(load_project_settings(tmp_path, dotenv, **changes).layers[0], trust_store)

    assert is_consent_valid("DB=rotated", password="${DB}")
    assert not is_consent_valid("OTHER=short", password="${OTHER}")
    assert not is_consent_valid("DB=short", password="${DB}", database="postgresql://me@127.0.0.1:2/runs")
    trust_store.close()


async def test_open_cluster_requires_consent_before_connecting(tmp_path):
    with pytest.raises(NotAccepted, match="doorkeep trust"):
        async with open_cluster(load_project_settings(tmp_path)):
            pass


async def test_missing_extra_error_includes_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "temporalio", None)
    with pytest.raises(UsageError, match=r'pip install "\.\[cluster\]"'):
        async with open_cluster(load_settings({"cluster": CLUSTER_SECTION})):
            pass


def test_worker_command_requires_cluster_section(project):
    process = project.run_command("worker", "--config", project.config_path)
    assert process.returncode == 2
    assert "No cluster is configured" in process.stderr
