"""Coverage-guided fuzzing of the project's own parsers: python fuzz/fuzz.py TARGET [SECONDS]. Requires atheris.

Each new kind of failure is printed with its input, on a line that starts with FAULT, and fuzzing continues.
"""

import json
import random
import sys
import tempfile
import traceback
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

import atheris
from pydantic_core import from_json

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

with atheris.instrument_imports(include=["doorkeep"]):
    from doorkeep.batch import read_tasks
    from doorkeep.calls import Tool
    from doorkeep.config.editing import ConfigEditor
    from doorkeep.config.reading import parse_document
    from doorkeep.config.servers import Server
    from doorkeep.config.settings import load_settings
    from doorkeep.errors import DoorkeepError
    from doorkeep.evals.cases import load_cases
    from doorkeep.tools.catalog import RegisteredTool
    from doorkeep.tools.search import ToolIndex
    from doorkeep.trust.grants import list_offers
    from doorkeep.trust.origins import find_origins
    from doorkeep.trust.policy import Policy
    from models.test_properties import parse_reply
    from support.decisions import decide_call
    from support.streams import EVENTS, Call, Turn, encode_events

TEMP_DIRECTORY = Path(tempfile.mkdtemp(prefix="fuzz-"))
EDGE_CASE_VALUES = [
    None, True, 0, -1, 1e400, 10**30, "", " ", "*", "${X}", "${X:-1}", "\0", "\ud800", "#", "~x", [], {},
    [[]], {"": {}},
]  # fmt: skip
CONFIG_NAME_BY_FIRST_BYTE = {b"{": "c.json", b"[": "c.toml"}
MATCHERS = {"path": {"under": "."}, "url": {"host": "*.example.com"}, "n": {"min": 1}, "id": {"matches": "OPS-*"}}


def build_policy(verdict, argument_name):
    rule = {verdict: "t", "when": {argument_name: MATCHERS[argument_name]}}
    return Policy("s", Server(command="x", trust="trusted", rules=[rule]), TEMP_DIRECTORY)


POLICY_PAIRS = [(build_policy("allow", name), build_policy("ask", name)) for name in MATCHERS]


def write_input_file(data, file_name):
    path = TEMP_DIRECTORY / file_name
    path.write_bytes(data)
    return path


def parse_json_object(data):
    try:
        value = from_json(data, allow_inf_nan=False)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def fuzz_config(data):
    path = write_input_file(data, CONFIG_NAME_BY_FIRST_BYTE.get(data[:1], "c.yaml"))
    settings = load_settings(path, TEMP_DIRECTORY)
    for name, server in settings.servers.items():
        decide_call(Policy(name, server, TEMP_DIRECTORY), Tool(name, "git_add", {}), {"repo_path": "."})
    config_editor = ConfigEditor(path)
    config_editor.set_value(("servers", "added"), {"command": "x"})
    config_editor.remove_server(next(iter(config_editor.server_sections)))


def fuzz_tasks(data):
    with suppress(DoorkeepError):
        read_tasks(write_input_file(data, "tasks.jsonl"), "batch")
    load_cases([write_input_file(data, "a.eval.yaml")])


def fuzz_stream(data):
    api = list(EVENTS)[len(data) % len(EVENTS)]
    with suppress(ValueError, TypeError, RecursionError):
        data = b"".join(encode_events(*json.loads(data)))
    midpoint = len(data) // 2
    message = parse_reply(api, [data[:midpoint], data[midpoint:]]).message
    # The reply must be serializable as strict JSON in UTF-8.
    content = [message.text, [tool_use.arguments for tool_use in message.calls]]
    json.dumps(content, ensure_ascii=False, allow_nan=False).encode()


def fuzz_schema(data):
    tool = Tool("s", "t", {"inputSchema": parse_json_object(data)})
    try:
        registered_tool = RegisteredTool.from_tool(tool, None)
    except ValueError:
        return
    assert registered_tool.spec.schema["type"] == "object"
    registered_tool.validator.find_errors({"a": [1], "b": {"a": None}})
    ToolIndex([tool]).search_tools(data.decode(errors="replace"))


def fuzz_arguments(data):
    arguments = parse_json_object(data)
    tool = Tool("s", "t", {"annotations": {"readOnlyHint": True}})
    typed_texts = ["see https://a.example.com"]
    for allow_policy, ask_policy in POLICY_PAIRS:
        allow_decision = decide_call(allow_policy, tool, arguments, typed=typed_texts)
        ask_decision = decide_call(ask_policy, tool, arguments, typed=typed_texts)
        # A condition that matches in an `allow` rule must also match in an `ask` rule.
        if allow_decision.reason_code == "allow rule":
            assert ask_decision.verdict == "ask"
    list_offers(tool, arguments, TEMP_DIRECTORY, is_remote=False, is_trusted=False)
    find_origins(arguments, [("typed", data.decode(errors="replace"))])


def load_seed_files(pattern):
    """Return the text of each YAML file that matches `pattern`, and its JSON equivalent."""
    yaml_texts = [path.read_text() for path in ROOT.glob(pattern)]
    json_texts = [json.dumps(parse_document(text, Path("x.yaml")).data) for text in yaml_texts]
    return yaml_texts + json_texts


SEED_TURN = Turn(["Hi"], (Call("f", '{"a": 1}'),), "Hm")
NODE_SCHEMA = {"type": ["object", "null"], "properties": {"a": {"$ref": "#/$defs/node"}}, "required": ["a"]}
SEED_SCHEMA = {
    "$defs": {"node": NODE_SCHEMA},
    "oneOf": [NODE_SCHEMA, {"properties": {"b": {"items": [NODE_SCHEMA], "const": 1}}}],
}
SEEDS = {
    "config": [
        *load_seed_files("config/*.yaml"),
        '{"mcpServers": {"a": {"command": "x", "args": ["${env:A}"], "disabledTools": ["b"], "timeout": 5}}}',
        '{"servers": {"a": {"type": "http", "url": "http://a", "headers": {"K": "${input:k}"}}}, "inputs": []}',
        '[mcp_servers.a]\ncommand = "x"\nenv_vars = ["A"]\n[mcp_servers.a.tools.b]\napproval_mode = "prompt"\n',
    ],
    "tasks": [
        *load_seed_files("tests/evals/cases/*.eval.yaml"),
        "One.\nTwo.\n",
        '{"id": "a", "task": "One.", "typed": true}\n',
    ],
    "stream": [json.dumps(list(generate_events(SEED_TURN, ["a"]))) for generate_events in EVENTS.values()],
    "schema": [json.dumps(SEED_SCHEMA)],
    "arguments": [
        json.dumps({"path": ["a/../b", "/x"], "url": "https://a.example.com:443/x?y", "n": 2, "id": "OPS-1"})
    ],
}
TARGETS = {
    "config": fuzz_config,
    "tasks": fuzz_tasks,
    "stream": fuzz_stream,
    "schema": fuzz_schema,
    "arguments": fuzz_arguments,
}


def iterate_locations(value):
    """Yield (container, key) for each nested value of the JSON `value`."""
    if not isinstance(value, dict | list):
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        yield from iterate_locations(value[key])


def mutate_json(data, rng):
    """Replace one nested value by an edge case, or by a copy of another nested value."""
    document = json.loads(data)
    locations = list(iterate_locations(document))
    container, key = rng.choice(locations)
    source_container, source_key = rng.choice(locations)
    container[key] = rng.choice([rng.choice(EDGE_CASE_VALUES), deepcopy(source_container[source_key])])
    return json.dumps(document, indent=rng.choice([None, 0])).encode()


def mutate_input(data, max_size, seed):
    """Prefer mutations that keep JSON valid, because few byte-level mutations pass the first parser."""
    rng = random.Random(seed)
    if rng.random() < 0.6:
        with suppress(ValueError, IndexError, RecursionError):
            return mutate_json(data, rng)[:max_size]
    return atheris.Mutate(data, max_size)


def main(target_name, seconds=600):
    target = TARGETS[target_name]
    reported_signatures = set()

    def run_target(data):
        try:
            target(data)
        except DoorkeepError:
            pass
        except Exception as error:
            project_frames = [
                frame for frame in traceback.extract_tb(error.__traceback__) if str(ROOT) in frame.filename
            ]
            signature = (type(error).__name__, project_frames[-1].filename, project_frames[-1].lineno)
            if signature not in reported_signatures:
                reported_signatures.add(signature)
                print("FAULT", *signature, ascii(str(error))[:200], data, flush=True)

    corpus_directory = TEMP_DIRECTORY / "corpus"
    corpus_directory.mkdir()
    for index, text in enumerate(SEEDS[target_name]):
        (corpus_directory / str(index)).write_text(text)
    options = [f"-max_total_time={seconds}", "-seed=1", "-timeout=30", f"-artifact_prefix={TEMP_DIRECTORY}/"]
    atheris.Setup([sys.argv[0], *options, str(corpus_directory)], run_target, custom_mutator=mutate_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
