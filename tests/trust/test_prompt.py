"""The approval prompt on a pseudo-terminal."""

import pytest

from support.endpoint import call_reply, multi_call_reply
from support.project import wait_until
from support.screen import PseudoTerminal

PROMPT = r"\[q\]uit: "


@pytest.fixture
def start_run(project):
    def start_run(*replies, task="Go", **options):
        project.add_replies(*replies, "Done.")
        return PseudoTerminal("run", task, "--config", project.config_path, cwd=project.cwd, **options)

    return start_run


def answer_prompts(terminal, *lines):
    for line in lines:
        terminal.wait_for_output(PROMPT)
        terminal.send_keys(line + "\n")


def build_write_reply(**arguments):
    return call_reply("probe__write", arguments)


def test_prompt_handles_approve_enter_invalid_note_session_and_quit(project, start_run):
    with start_run(*(build_write_reply(n=n) for n in range(5)), call_reply("probe__read")) as terminal:
        answer_prompts(terminal, "y", "", "yes but no", "n use staging", "s", "q")
        assert terminal.wait_for_exit() == 130
    assert project.probe.calls == [("write", {"n": n}) for n in (0, 3, 4)]
    assert "denied it" in project.get_tool_results()[1] and "use staging" in project.get_tool_results()[2]
    assert len(project.endpoint.requests) == 6


def test_always_lists_each_scope_and_applies_selected_one(project, start_run):
    first_reply, inside_reply, outside_reply = (
        build_write_reply(path=path, url="https://a.example") for path in ("out/a", "out/b", "c")
    )
    with start_run(
        first_reply, inside_reply, outside_reply, call_reply("probe__read"), call_reply("probe__read", {"n": 2})
    ) as terminal:
        answer_prompts(terminal, "a")
        terminal.wait_for_output("go back: ")
        terminal.send_keys("\n")
        answer_prompts(terminal, "a")
        option_number = terminal.wait_for_output(r"(\d) +probe.write, whenever path is inside \S+/out\n")[1]
        terminal.wait_for_output("go back: ")
        terminal.send_keys(option_number + "\n")
        answer_prompts(terminal, "n", "a")
        option_number = terminal.wait_for_output(r"(\d) +trust probe")[1]
        terminal.wait_for_output("go back: ")
        terminal.send_keys(option_number + "\n")
        assert terminal.wait_for_exit() == 0
    assert all(label in terminal.text for label in ("url is on a.example", 'path is "out/a"', "with any arguments"))
    assert [arguments.get("path", tool) for tool, arguments in project.probe.calls] == [
        "out/a",
        "out/b",
        "read",
        "read",
    ]


def test_type_ahead_and_eof_do_not_approve(project, start_run):
    def reply_after_typing(request):
        wait_until(lambda: has_typed)
        return build_write_reply(n=1)

    has_typed = False
    with start_run(reply_after_typing, build_write_reply(n=2)) as terminal:
        terminal.send_keys("y\ny\ny")
        has_typed = bool(terminal.wait_for_output("y\ny\ny"))
        answer_prompts(terminal, "\ny")  # Presses Enter, then types `y` before the next prompt appears.
        terminal.wait_for_output(PROMPT)
        terminal.send_keys("y\x04")
        assert terminal.wait_for_exit() == 130
    assert project.probe.calls == []


def test_piped_input_does_not_approve(project, start_run, tmp_path):
    (tmp_path / "input").write_text("y\ny\n")
    with (tmp_path / "input").open() as input_file, start_run(build_write_reply(), stdin=input_file) as terminal:
        answer_prompts(terminal, "")
        assert terminal.wait_for_exit() == 0
    assert project.probe.calls == []


def test_calls_of_one_step_are_displayed_together_untruncated_and_escaped(project, start_run):
    long_text = "".join(f"line {n}\n" for n in range(300))
    control_text = "a\x1b[2K\rb\u202ec\u200bd\U000e0041" + " " * 5000 + "tail"
    reply = multi_call_reply(
        build_write_reply(to="ops@example.com", text=long_text), build_write_reply(**{"k\x1b[1A": control_text})
    )
    with start_run(reply, task="Mail ops@example.com") as terminal:
        terminal.wait_for_output(PROMPT)
        prompt_text = terminal.text
        terminal.send_keys("n\n")
        answer_prompts(terminal, "y")
        assert terminal.wait_for_exit() == 0
    assert all(f"line {n}\n" in prompt_text for n in range(300))
    assert (
        r"a\x1b[2K\rb\u202ec\u200bd\U000e0041" in prompt_text and "5000 blanks" in prompt_text and "tail" in prompt_text
    )
    assert "ops@example.com first appeared in what you typed" in prompt_text and "probe is untrusted" in prompt_text
    assert not any(
        sequence in terminal.text for sequence in ("\x1b[2K\rb", "\x1b[1A", "\u202e", "\u200b", "\U000e0041")
    )
    assert project.probe.calls == [("write", {"k\x1b[1A": control_text})]
