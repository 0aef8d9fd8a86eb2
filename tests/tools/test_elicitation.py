import json

from support.endpoint import call_reply
from support.screen import PseudoTerminal

FIELDS = {
    "name": {"type": "string", "title": "Name\x1b[2J", "minLength": 2},
    "count": {"type": "integer", "default": 2},
    "share": {"type": "number", "maximum": 1},
    "gift": {"type": "boolean"},
    "size": {"type": "string", "oneOf": [{"const": "s", "title": "Small"}, {"const": "l", "title": "Large"}]},
    "extras": {"type": "array", "items": {"type": "string", "enum": ["bow", "card"]}},
    "note": {"type": "string"},
}
FORM_ELICITATION = {
    "message": "Your order?",
    "requestedSchema": {"type": "object", "properties": FIELDS, "required": ["name"]},
}
URL_ELICITATION = {"mode": "url", "message": "Sign in", "url": "https://login.example/a", "elicitationId": "1"}


def test_form_and_url_elicitation_in_terminal(project, create_peer):
    peer = create_peer("legacy-stdio")
    requests = [
        {"method": "elicitation/create", "params": params}
        for params in (FORM_ELICITATION, FORM_ELICITATION, FORM_ELICITATION, URL_ELICITATION)
    ]
    project.add_replies(
        *(call_reply("peer__read", {"ask": request, "n": index}) for index, request in enumerate(requests)), "All done."
    )
    prompts_and_inputs = [
        (r"(?s)The server peer asks.*Your order\?.*y/N\]", "y\n"),
        (r"Name\\x1b\[2J \(required\):", "\n"),
        (r"(?s)field is required.*\):", "A\n"),
        (r"(?s)shorter than 2.*\):", "Acme\n"),
        (r"count \(default 2\):", "\n"),
        (r"share .*:", "nan\n"),
        (r"(?s)not of type.*\):", "0.5\n"),
        (r"gift \(y/n.*:", "y\n"),
        (r"s = Small \| l = Large.*:", "l\n"),
        (r"bow \| card.*:", "bow, card\n"),
        (r"note \(optional\):", "\n"),
        (r"y/N\]", "n\n"),
        (r"y/N\]", "y\n"),
        (r"required\):", "\x04"),
        (r"(?s)https://login.example/a.*y/N\]", "y\n"),
    ]
    with PseudoTerminal(
        "run", "Order.", "--allow", "peer.read", "--config", project.config_path, cwd=project.cwd
    ) as terminal:
        for prompt, keys in prompts_and_inputs:
            terminal.wait_for_output(prompt)
            terminal.send_keys(keys)
        assert terminal.wait_for_exit() == 0
    assert "\x1b[2J" not in terminal.text
    form_result, *other_results = [response["result"] for response in peer.get_received_messages(None)]
    values = {"name": "Acme", "count": 2, "share": 0.5, "gift": True, "size": "l", "extras": ["bow", "card"]}
    assert form_result == {"action": "accept", "content": values}
    assert other_results == [{"action": "decline"}, {"action": "decline"}, {"action": "accept"}]


def test_form_is_declined_without_terminal(project, create_peer):
    create_peer("legacy-stdio")
    arguments = json.dumps({"ask": {"method": "elicitation/create", "params": FORM_ELICITATION}})
    _, output = project.run_json("call", "peer.read", arguments, "--config", project.config_path)
    assert '"decline"' in output["output"]
    assert "no terminal and no elicitor" in output["output"]
