"""The chat in a real pseudo-terminal."""

import json
import re
import signal
import subprocess
import sys

from support import sdk_server
from support.endpoint import Endpoint, call_reply, stalled_reply, text_reply
from support.project import COMMAND, define_tool, is_running, wait_until
from support.screen import PseudoTerminal

APPROVAL_PROMPT = r"Run probe\.write\? \[y\]es.*:"
ARROW_UP = "\x1b[A"
ALT_ENTER = "\x1b\r"


def start_chat(project, *argv):
    return PseudoTerminal(*argv, "--config", project.config_path, cwd=project.cwd, env={"TERM": "xterm"})


def get_user_texts(request):
    return [message["content"] for message in request["messages"] if message["role"] == "user"]


def test_chat_handles_approval_denial_interrupt_model_switch_and_resume(project):
    project.add_replies(
        text_reply("It is **four**.", usage=(1500, 100)),
        *(call_reply("probe__write", {"n": 1}), "It is written."),
        *(call_reply("probe__write", {"n": 2}), "Then I will leave it."),
        call_reply("probe__read", {"sleep": 60}),
    )
    with Endpoint(["The spare model here.", "I remember it."]) as spare_endpoint:
        servers = {"probe": project.probe.build_entry(trust="trusted"), "broken": {"command": "no-such-program"}}
        model_settings = {"context_window": 16000, "price": {"input": 10, "output": 50}}
        project.configure(
            servers, model_settings, models={"spare": {"base_url": spare_endpoint.url, "id": "spare-model"}}
        )
        with start_chat(project) as screen:
            screen.wait_for_output(">")
            screen.send_keys("What is two and two?\r")
            screen.wait_for_output(r"It is four\.\n")
            screen.wait_for_output(r"main · context 1\.6k \(10%\) · 0\.0200 USD")

            # A "y" that is typed before the approval prompt is a chat message, not an approval.
            screen.send_keys("Write one.\ry\r")
            screen.wait_for_output(APPROVAL_PROMPT)
            assert project.probe.calls == []
            project.endpoint.replies.insert(3, "Yes to what?")
            screen.send_keys("y\r")
            screen.wait_for_output(r"✓ probe\.write n=1 \d+\.\d s\n")
            screen.wait_for_output(r"Yes to what\?\n")

            screen.send_keys("Write two.\r")
            screen.wait_for_output(APPROVAL_PROMPT)
            screen.send_keys("n not that one\r")
            screen.wait_for_output(r"✗ probe\.write n=2 refused\n")
            screen.wait_for_output(r"Then I will leave it\.\n")
            assert "not that one" in project.get_tool_results()[-1]

            screen.send_keys("Read slowly.\r")
            wait_until(lambda: len(project.probe.calls) == 2)
            screen.send_keys("\x03")
            screen.wait_for_output("Stopped")
            wait_until(
                lambda: "notifications/cancelled" in [notice["method"] for notice in project.probe.read_log("notices")]
            )

            screen.send_keys("/model spare\rWho is there?\r")
            screen.wait_for_output(r"The spare model here\.\n")
            screen.send_keys("\x04")
            session_id = screen.wait_for_output(r"doorkeep chat (\w+)")[1]
            assert screen.wait_for_exit() == 0
        assert screen.text.count("The server broken") == 1
        assert not re.search(r"\x1b\[[\d;]*[349]\dm", screen.text)  # NO_COLOR is set.

        with start_chat(project, "chat", session_id) as screen:
            screen.wait_for_output("The spare model here")
            screen.send_keys("/model\r")
            screen.wait_for_output(r"The model is spare\.\n[^>]*>")
            screen.send_keys(f"{ARROW_UP}{ARROW_UP}{ALT_ENTER}Again.\r")
            screen.wait_for_output(r"I remember it\.\n")
            screen.send_keys("/quit\r")
            assert screen.wait_for_exit() == 0
    assert get_user_texts(spare_endpoint.requests[-1])[0] == "What is two and two?"
    assert get_user_texts(spare_endpoint.requests[-1])[-1].startswith("Who is there?\nAgain.")
    assert project.probe.calls == [("write", {"n": 1}), ("read", {"sleep": 60})]


def test_run_accepts_effort_change_and_resumes_after_interrupted_approval(project):
    project.add_replies(
        stalled_reply("§"), call_reply("probe__write"), "Finished\x1b]0;title\x07 [here](https://example.com/x)."
    )
    with start_chat(project) as screen:
        screen.wait_for_output(">")
        screen.send_keys("Begin.\r")
        screen.wait_for_output("§")  # An incomplete block is previewed.
        screen.send_keys("/effort xh")
        screen.wait_for_output("xhigh")
        screen.send_keys("\t\r")
        screen.wait_for_output("The effort is now xhigh")
        screen.send_keys("\x03")
        screen.wait_for_output("Stopped")
        screen.send_keys("/resume\r")
        screen.wait_for_output(APPROVAL_PROMPT)
        screen.send_keys("\x03")
        screen.wait_for_output("Stopped")
        assert project.probe.calls == []
        screen.send_keys("/resume\r")
        screen.wait_for_output(APPROVAL_PROMPT)
        screen.send_keys("y\r")
        screen.wait_for_output(re.escape(r"Finished\x1b]0;title\x07 here (https://example.com/x)." + "\n"))
        screen.process.send_signal(signal.SIGTERM)
        assert screen.wait_for_exit() == 130
    assert "\x1b]" not in screen.text
    assert project.endpoint.requests[-1]["reasoning_effort"] == "xhigh"
    assert not is_running(project.probe.read_log("starts")[0]["pid"])


def test_attachments_and_prompts_are_not_typed_input_and_forms_are_inline(project):
    peer_entry = {"command": sys.executable, "args": [sdk_server.__file__], "trust": "trusted"}
    peer_entry["rules"] = [{"deny": "read_resource", "when": {"uri": {"matches": "*sunday"}}}]
    project.configure({"peer": peer_entry, "probe": project.probe.build_entry(trust="trusted")})
    project.probe.write_config([define_tool("read", read_only=True, properties={"url": {"type": "string"}})])
    (project.cwd / "my links.txt").write_text("See https://example.com/file now")
    fetch_replies = {
        source: call_reply("probe__read", {"url": f"https://example.com/{source}"})
        for source in ("typed", "file", "prompt")
    }
    project.add_replies(
        fetch_replies["typed"],
        fetch_replies["file"],
        "Read.",
        fetch_replies["prompt"],
        "Greeted.",
        call_reply("peer__order"),
        "Ordered.",
    )
    with start_chat(project) as screen:
        screen.wait_for_output(">")
        screen.send_keys("/resources peer\r")
        screen.wait_for_output(r"@peer:note://today +\w+\n")
        screen.send_keys("Look at @peer:note://day/sunday\r")
        screen.wait_for_output("Refused")
        screen.send_keys('Get https://example.com/typed for @oncall with @"my links.txt" and @peer:note://today.\r')
        screen.wait_for_output(r"(?s)url: \S+/file.*Run probe\.read\?.*:")
        screen.send_keys("n\r")
        screen.wait_for_output(r"Read\.\n")
        screen.send_keys("/peer:greet https://example.com/prompt\r")
        screen.wait_for_output(r"(?s)url: \S+/prompt.*Run probe\.read\?.*:")
        screen.send_keys("n\r")
        screen.wait_for_output(r"Greeted\.\n")
        screen.send_keys("Order.\r")
        for field, answer in {"Answer it": "y", "Name": "Kim", "Count": "", "Size": "small", "Gift": "n"}.items():
            screen.wait_for_output(rf"{field}.*[:\]] $")
            screen.send_keys(f"{answer}\r")
        screen.wait_for_output(r"Ordered\.\n")
    assert "\x1b[6n" not in screen.text  # A cursor position report would be read as the next field's value.
    first_request_text = json.dumps(get_user_texts(project.endpoint.requests[0]))
    assert "Water the plants." in first_request_text
    assert "sunday" not in first_request_text
    assert project.probe.calls == [("read", {"url": "https://example.com/typed"})]
    assert "ordered 2 small for Kim" in project.get_tool_results()[-1]


def test_config_error_exits_chat_and_prints_cause(project):
    project.config_path.write_text("modle: main\n")
    with start_chat(project) as screen:
        assert screen.wait_for_exit() == 2
    assert "modle" in screen.text


def test_non_utf8_piped_line_is_rejected(project):
    command = [*COMMAND, "chat", "--config", project.config_path]
    process = subprocess.run(command, cwd=project.cwd, input="Grüße\n".encode("cp1252"), capture_output=True)
    assert process.returncode == 2 and b"not UTF-8" in process.stderr
    assert project.endpoint.requests == []


def test_paused_piped_chat_prints_pending_call(project):
    project.add_replies(call_reply("probe__write", {"text": "marmalade"}))
    process = project.run_command("chat", "--config", project.config_path, stdin="Write.\n")
    assert process.returncode == 3 and "marmalade" in process.stderr.partition("Paused")[2]
