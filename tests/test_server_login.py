import httpx2
import pytest

from doorkeep.config.settings import load_settings
from doorkeep.errors import NotAccepted
from doorkeep.server_login import log_in, log_out
from support.oauth_server import OAuthServer


@pytest.fixture
def oauth_server(project):
    with OAuthServer() as server:
        project.configure({"wiki": {"url": server.url}})
        yield server


async def follow_redirects(url):
    async with httpx2.AsyncClient(follow_redirects=True, trust_env=False) as client:
        await client.get(url)


async def test_login_and_logout_return_outcomes_and_print_nothing(project, oauth_server, capsys):
    settings = load_settings(project.config_path)
    assert await log_in(settings, "wiki", follow_redirects, use_keychain=False) == "unencrypted"
    assert await log_out(settings, "wiki") == "revoked"
    assert await log_out(settings, "wiki") == "not_logged_in"
    assert tuple(capsys.readouterr()) == ("", "")


async def test_login_requires_project_consent(project, oauth_server):
    project.config_path.rename(project.cwd / "doorkeep.yaml")
    with pytest.raises(NotAccepted):
        await log_in(load_settings(None, project.cwd), "wiki", follow_redirects, use_keychain=False)
