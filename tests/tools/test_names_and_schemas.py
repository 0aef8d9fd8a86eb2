import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from doorkeep.tools.names import build_model_name
from doorkeep.tools.schemas import SchemaValidator, exceeds_depth, to_portable_schema
from support import strict
from support.endpoint import call_reply, multi_call_reply
from support.project import define_tool

STRING_SCHEMA = {"type": "string"}
NAMES = st.text("ab_.- 1é", min_size=1, max_size=4) | st.text("ab_.", min_size=55, max_size=70)


def define_tool_with_schema(name, schema):
    return define_tool(name, read_only=True) | {"inputSchema": schema}


def get_offered_schemas(project):
    functions = [spec["function"] for spec in project.endpoint.requests[0]["tools"]]
    return {function["name"].removeprefix("peer__"): function["parameters"] for function in functions}


@given(st.sets(st.tuples(NAMES, NAMES), max_size=8))
def test_names_are_valid_and_unique(pairs):
    names = {build_model_name(*pair) for pair in pairs}
    assert len(names) == len(pairs)
    assert all(re.fullmatch(r"[A-Za-z][\w-]{0,63}", name, re.ASCII) for name in names)


async def test_sanitized_names_are_stable_across_history_and_hosts(project, create_peer):
    unsafe_names = ["get page.v2", "get page v2", "x" * 80 + "a", "x" * 80 + "b"]
    peer = create_peer("legacy-stdio", "wiki", tools=[define_tool(name, read_only=True) for name in unsafe_names])
    project.add_replies(
        lambda body: multi_call_reply(*((spec["function"]["name"], {}) for spec in body["tools"])), "Done.", "Again."
    )
    first_result = await project.run()
    await project.run("More.", session=first_result.session)
    history = []
    for message in project.endpoint.requests[-1]["messages"]:
        history += [tool_call["function"]["name"] for tool_call in message.get("tool_calls", ())]
    assert history == project.get_offered_names(0) == project.get_offered_names(-1)
    assert sorted(name for name, _ in peer.calls) == sorted(unsafe_names)


async def test_calls_route_to_correct_server_and_only_unambiguous_names_resolve(project, create_peer):
    staging = create_peer("legacy-stdio", "staging")
    prod = create_peer(
        "modern-stdio", "prod", tools=[define_tool(name, read_only=True) for name in ("read", "get_sum")]
    )
    names = ["staging__read", "prod.read", "get_sum", "prod_get.sum", "read"]
    project.add_replies(multi_call_reply(*((name, {"n": index}) for index, name in enumerate(names))), "Done.")
    await project.run()
    assert staging.calls == [("read", {"n": 0})]
    assert sorted((arguments["n"], name) for name, arguments in prod.calls) == [
        (1, "read"),
        (2, "get_sum"),
        (3, "get_sum"),
    ]
    assert "most similar names are: staging__read, prod__read" in project.get_tool_results()[-1]


NODE = {"type": "object", "properties": {"n": {"type": "integer"}, "next": {"$ref": "#/$defs/Node"}}}
NONPORTABLE_SCHEMAS = {
    "bare": {"type": "object"},
    "absent": None,
    "list": {"type": "object", "properties": {"ids": {"type": "array"}}},
    "sibling": {
        "properties": {"a": {"$ref": "#/$defs/A", "description": "Mine"}},
        "$defs": {"A": STRING_SCHEMA, "B": STRING_SCHEMA},
    },
    "tree": {"$ref": "#/$defs/Node", "$defs": {"Node": NODE}},
    "either": {"oneOf": [{"properties": {key: STRING_SCHEMA}, "required": [key]} for key in "ab"]},
    "from_go": {
        "type": "object",
        "properties": {"a": STRING_SCHEMA | {"description": None, "default": None}},
        "required": None,
    },
    "from_php": {"type": "object", "properties": []},
    "draft4": {"properties": {"n": {"type": ["number", "null"], "minimum": 0, "exclusiveMinimum": True}}},
    "titled": {"title": "Args", "properties": {"repo_path": {"title": "Repo Path"}, "title": {"title": "Heading"}}},
}


@pytest.mark.parametrize("connection_mode", ["legacy-stdio", "modern-http"])
async def test_model_receives_portable_schemas_and_validation_uses_originals(project, create_peer, connection_mode):
    peer = create_peer(
        connection_mode, tools=[define_tool_with_schema(name, schema) for name, schema in NONPORTABLE_SCHEMAS.items()]
    )
    nested_arguments = {"next": {"next": {"next": {"next": {"n": "not a number"}}}}}
    project.add_replies(
        multi_call_reply(("tree", nested_arguments), ("either", {"a": "1", "b": "2"}), ("either", {"a": "1"})), "Done."
    )
    await project.run()
    schemas = get_offered_schemas(project)
    assert list(schemas) == list(NONPORTABLE_SCHEMAS)
    assert schemas["bare"] == schemas["absent"] == schemas["from_php"] == {"type": "object", "properties": {}}
    assert "items" in schemas["list"]["properties"]["ids"]
    assert schemas["sibling"] == {"type": "object", "properties": {"a": STRING_SCHEMA | {"description": "Mine"}}}
    assert schemas["either"] == {"type": "object", "properties": {"a": STRING_SCHEMA, "b": STRING_SCHEMA}}
    assert schemas["titled"] == {"type": "object", "properties": {"repo_path": {}, "title": {"title": "Heading"}}}
    assert "$ref" not in json.dumps(schemas)
    assert peer.calls == [("either", {"a": "1"})]
    assert "next.next.next.next.n" in project.get_tool_results()[0]


@pytest.mark.parametrize("provider", strict.MODELS)
def test_every_provider_accepts_portable_schemas(provider):
    schemas = {name: to_portable_schema(schema or {}) for name, schema in NONPORTABLE_SCHEMAS.items()}
    assert strict.check_tools(provider, [(name, "", schema) for name, schema in schemas.items()]) is None


@pytest.mark.parametrize("connection_mode", ["legacy-stdio", "modern-stdio", "modern-http", "legacy-sse"])
async def test_invalid_tool_is_excluded_with_notice(project, create_peer, connection_mode):
    nested = {}
    for _ in range(70):
        nested = {"not": nested}
    remote_schema = {"properties": {"a": {"$ref": f"{project.endpoint.url}/schema.json"}}}
    invalid_tools = [
        define_tool_with_schema("wordy", "an object"),
        define_tool_with_schema("typo", {"type": "strng"}),
        define_tool_with_schema("deep", nested),
        define_tool_with_schema("remote", remote_schema),
    ]
    valid_tool = define_tool("good") | {"annotations": "none", "outputSchema": 5, "icons": 5}
    task_tool = define_tool("task") | {"execution": {"taskSupport": "required"}}
    create_peer(
        connection_mode,
        tools=[*invalid_tools, None, {"description": "Nameless"}, valid_tool, define_tool("good"), task_tool],
    )
    notices = []
    async with project.create_host() as host:
        assert [offered_tool.name for offered_tool in await host.tools(notices.append)] == ["good"]
    excluded_names = [re.match(r"The tool peer\.(\S+) is excluded", notice.text)[1] for notice in notices]
    assert sorted(excluded_names) == ["?", "deep", "good", "remote", "typo", "wordy"]
    assert project.endpoint.connections == 0


@pytest.mark.parametrize("leaf", [STRING_SCHEMA, {"enum": [f"value {n}" for n in range(5000)]}])
def test_exponential_reference_expansion_is_bounded(leaf):
    levels = {f"L{n}": {"properties": {key: {"$ref": f"#/$defs/L{n + 1}"} for key in "abcdefghij"}} for n in range(6)}
    assert len(json.dumps(to_portable_schema({"$ref": "#/$defs/L0", "$defs": levels | {"L6": leaf}}))) < 300_000


def test_reference_chain_depth_is_bounded():
    levels = {"L7": STRING_SCHEMA}
    for depth in range(7):
        nested_schema = {"$ref": f"#/$defs/L{depth + 1}"}
        for _ in range(50):
            nested_schema = {"type": "array", "items": nested_schema}
        levels[f"L{depth}"] = nested_schema
    schema = {"properties": {"a": {"$ref": "#/$defs/L0"}}, "$defs": levels}
    assert not exceeds_depth(to_portable_schema(schema), 128)
    assert SchemaValidator(schema).find_errors({"a": 1})


async def test_lone_surrogate_in_arguments_is_rejected_without_restart(project, create_peer):
    peer = create_peer("legacy-stdio")
    project.add_replies(call_reply("peer__write", '{"text": "\\ud83d"}'), call_reply("peer__read"), "Done.")
    assert (await project.run(allow=["peer.write"])).status == "done"
    assert peer.calls == [("read", {})]
    assert len(peer.pids) == 1


DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
POSITIVE = {"minimum": 0, "exclusiveMinimum": True}
# By tool name: the schema's root keywords, the schema of the argument `a`, an invalid value and a valid one.
MIXED_DRAFTS = {
    "exclusive": ({}, POSITIVE, 0, 1),
    "inclusive": ({}, {"maximum": 1, "exclusiveMaximum": False}, 2, 1),
    "dependent": ({}, POSITIVE | {"dependentRequired": {"items": ["b"]}}, {"items": 1}, {"items": 1, "b": 1}),
    "dependencies": ({}, {"dependencies": {"items": ["b"]}}, {"items": 1}, {"items": 1, "b": 1}),
    "const": (DRAFT_4, {"const": POSITIVE}, {"minimum": 0, "exclusiveMinimum": 0}, POSITIVE),
    "tuple": (DRAFT_7, {"items": [STRING_SCHEMA], "additionalItems": False}, ["x", "y"], ["x"]),
    "pointer": (DRAFT_7, {"items": [STRING_SCHEMA, {"$ref": "#/properties/a/items/0"}]}, ["x", 1], ["x", "y"]),
    "prefix": (DRAFT_7, {"prefixItems": [STRING_SCHEMA]}, [1], ["x"]),
    "anchor": (DRAFT_4 | {"definitions": {"t": STRING_SCHEMA | {"id": "#text"}}}, {"$ref": "#text"}, 1, "x"),
    "identifier": (DRAFT_7, STRING_SCHEMA | {"$id": "#/properties/a"}, 1, "x"),
    "recursive": ({"$recursiveAnchor": True}, {"$recursiveRef": "#"}, 1, {}),
    "annotations": ({}, {"const": 1, "examples": "1", "deprecated": "Use b."}, 2, 1),
    "format": ({}, STRING_SCHEMA | {"format": "date"}, 1, "next Tuesday"),
}


async def test_arguments_are_validated_against_keywords_of_every_draft(project, create_peer):
    tools = [
        define_tool(name, read_only=True, properties={"a": argument_schema}, **root)
        for name, (root, argument_schema, _, _) in MIXED_DRAFTS.items()
    ]
    peer = create_peer("legacy-stdio", tools=tools)
    tool_calls = [(name, {"a": value}) for name, (_, _, *values) in MIXED_DRAFTS.items() for value in values]
    project.add_replies(multi_call_reply(*tool_calls), "Done.")
    await project.run()
    assert len(peer.calls) == len(MIXED_DRAFTS)
    assert dict(peer.calls) == {name: {"a": valid} for name, (_, _, _, valid) in MIXED_DRAFTS.items()}
