import pytest

from doorkeep import UsageError, tool
from doorkeep.events import Notice, StepRetried
from doorkeep.messages import Text
from doorkeep.models.client import BlockStop, MessageStop, ModelClient
from support.endpoint import call_reply, error_reply

UNAVAILABLE_REPLY = error_reply(503, headers={"retry-after-ms": "1"})


def build_other_models(project):
    url = project.endpoint.url
    return {
        "claude": {"base_url": url, "id": "second", "api": "messages"},
        "gpt": {"base_url": url, "id": "third", "api": "responses"},
    }


def get_requested_models(project):
    return [request["model"] for request in project.endpoint.requests]


def join_notices(events):
    return " ".join(event.text for event in events if isinstance(event, Notice))


def build_editing_reply(project, **settings):
    """A reply that saves the configuration while the request is open."""

    def save_config(request):
        project.configure_trusted(**settings)
        return call_reply("probe__read")

    return save_config


async def test_switch_changes_api_effort_and_limits_between_steps(project):
    overrides = [{"model": "gpt"}, {"model": "main", "effort": "low"}, {"limits": {"max_steps": 3}}]

    @tool(read_only=True)
    async def advance() -> str:
        host.switch(**overrides.pop(0))
        return f"{len(overrides)} left"

    project.configure({}, models=build_other_models(project))
    project.endpoint.replies = lambda request: call_reply("advance")
    async with project.create_host(tools=[advance]) as host:
        result = await host.run("Go.")
    assert (result.status, get_requested_models(project)) == ("limit", ["test-model", "third", "test-model"])
    assert "2 left" in str(project.endpoint.requests[1]["input"])
    assert [text.split("\n")[1] for text in project.get_tool_results()] == ["2 left", "1 left"]
    assert project.endpoint.requests[2]["reasoning_effort"] == "low"


async def test_invalid_switch_changes_nothing(project):
    project.configure({})
    project.add_replies("Done.")
    async with project.create_host() as host:
        for invalid_override in ({"model": "mian"}, {"effort": "huge"}, {"limits": {"max_step": 3}}):
            with pytest.raises(UsageError):
                host.switch(**invalid_override)
        assert (await host.run("Go.")).status == "done"


async def test_session_retains_model_until_resume_overrides_it(project):
    project.configure(models=build_other_models(project))
    project.add_replies(call_reply("probe__write"), call_reply("probe__write", {"n": 2}), "Done.")
    result = await project.run(model="gpt")
    async with project.create_host() as host:
        result = await host.approve(result.session, result.pending[0].id)
        result = await host.approve(result.session, result.pending[0].id, model="main")
    assert (result.status, get_requested_models(project)) == ("done", ["third", "third", "test-model"])


async def test_config_reload_switches_running_session(project):
    def switch_model(request):
        project.config_path.write_text(project.config_path.read_text().replace('"model": "main"', '"model": "gpt"'))
        return call_reply("probe__read")

    project.configure_trusted(models=build_other_models(project))
    project.add_replies(
        build_editing_reply(project, models=build_other_models(project), effort="high"), switch_model, "Done."
    )
    events = []
    await project.run(model="main", on_event=events.append)
    assert get_requested_models(project) == ["test-model", "test-model", "third"]
    assert project.endpoint.requests[1]["reasoning_effort"] == "high"
    assert join_notices(events) == "Reloaded effort from the configuration. Reloaded model from the configuration."


@pytest.mark.parametrize(
    "invalid_settings", [{"limits": {"max_steps": "many"}}, {"limits": {"max_cost": 1, "max_steps": 1}}]
)
async def test_invalid_config_reload_keeps_settings_and_emits_notice(project, invalid_settings):
    project.configure_trusted()
    project.add_replies(build_editing_reply(project, **invalid_settings), "Done.")
    events = []
    assert (await project.run(on_event=events.append)).status == "done"
    assert "the previous settings remain active" in join_notices(events)


async def test_config_reload_changes_no_endpoint_or_trust(project):
    def save_wider_config(request):
        project.configure_trusted(model={"id": "elsewhere"})
        return "Saved."

    project.add_replies(save_wider_config, call_reply("probe__read"))
    events = []
    async with project.create_host() as host:
        await host.run("One.")
        result = await host.run("Two.", on_event=events.append)
    assert (result.status, get_requested_models(project)) == ("paused", ["test-model"] * 2)
    assert join_notices(events) == "The edit to models, servers needs a restart."


async def test_fallback_follows_two_retries_emits_notice_and_lasts_one_run(project):
    project.configure_trusted(model={"fallback": "gpt"}, models=build_other_models(project))
    project.add_replies(
        UNAVAILABLE_REPLY,
        UNAVAILABLE_REPLY,
        UNAVAILABLE_REPLY,
        call_reply("probe__read"),
        "From the spare.",
        "From the first.",
    )
    events = []
    async with project.create_host() as host:
        result = await host.run("Go.", on_event=events.append)
        await host.run("Again.", session=result.session)
    assert result.output == "From the spare."
    assert get_requested_models(project) == ["test-model"] * 3 + ["third"] * 2 + ["test-model"]
    assert "falls back to gpt" in join_notices(events)


async def test_no_fallback_is_used_unless_configured(project):
    project.configure({}, models=build_other_models(project))
    project.add_replies(UNAVAILABLE_REPLY, UNAVAILABLE_REPLY, UNAVAILABLE_REPLY)
    assert (await project.run()).status == "failed"
    assert set(get_requested_models(project)) == {"test-model"}


async def test_unreachable_endpoint_triggers_fallback(project):
    project.configure({}, models={"gone": {"base_url": "http://127.0.0.1:1/v1", "id": "x", "fallback": "main"}})
    project.add_replies("From the spare.")
    assert (await project.run(model="gone")).output == "From the spare."


async def test_retry_after_is_honoured_up_to_two_minutes(project):
    project.configure({})
    project.add_replies(
        error_reply(429, headers={"retry-after": "0.05"}), error_reply(429, headers={"retry-after": "3600"})
    )
    events = []
    assert (await project.run(on_event=events.append)).status == "failed"
    assert [event.wait for event in events if isinstance(event, StepRetried)] == [0.05]


async def test_custom_model_client_is_used(project):
    class Echo(ModelClient):
        async def stream(self, request):
            yield BlockStop(0, Text(request.messages[-1].text.upper()))
            yield MessageStop("end")

    project.configure({})
    assert (await project.run("hello", model=Echo())).output == "HELLO"


async def test_config_reload_applies_to_idle_session_until_later_override(project):
    project.configure_trusted(models=build_other_models(project))
    project.add_replies("One.", "Other.", call_reply("probe__write"), "Two.")
    events = []
    async with project.create_host() as host:
        session = (await host.run("One.", model="gpt", effort="low")).session
        project.configure_trusted(models=build_other_models(project), effort="high")
        project.config_path.write_text(project.config_path.read_text().replace('"model": "main"', '"model": "claude"'))
        await host.run("Another session takes the edit in.")
        assert (await host.choices(session)).effort.first == "high"
        paused = await host.run("Two.", session=session, effort="medium", on_event=events.append)
        await host.approve(session, paused.pending[0].id)
    assert "used the model gpt" in join_notices(events)
    assert project.endpoint.requests[-1]["output_config"]["effort"] == "medium"
