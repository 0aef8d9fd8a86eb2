"""No rule order, encoding of a path or URL, or value type turns a `deny` verdict into `allow`."""

import os
from urllib.parse import quote

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from doorkeep.calls import Tool
from doorkeep.config.rules import Rule
from doorkeep.config.servers import Server
from doorkeep.trust.policy import Policy
from doorkeep.trust.rule_index import Arguments, CompiledRule, RuleIndex
from support.decisions import decide_call

property_settings = settings(
    max_examples=200, suppress_health_check=[HealthCheck.filter_too_much, HealthCheck.too_slow]
)


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    root = tmp_path_factory.mktemp("tree").resolve()
    for directory in ("private/deep", "open/deep"):
        (root / directory).mkdir(parents=True)
    for link, target in {
        "open/link": "private",
        "open/deep_link": "private/deep",
        "private/back_link": "open/deep",
    }.items():
        (root / link).symlink_to(root / target)
    return root


def get_verdict(directory, rules, arguments):
    policy = Policy("s", Server(command="s", rules=rules), directory)
    return decide_call(policy, Tool("s", "tool", {}), arguments).verdict


def bypasses_deny(directory, matcher, value):
    return get_verdict(directory, [{"allow": "*"}, {"deny": "tool", "when": {"x": matcher}}], {"x": value}) != "deny"


def is_allowed(directory, matcher, value):
    return get_verdict(directory, [{"allow": "tool", "when": {"x": matcher}}], {"x": value}) == "allow"


def build_text_strategy(*fragments, max_size=5):
    return st.lists(st.sampled_from(fragments), max_size=max_size).map("".join)


strings = build_text_strategy(
    "a", "A", "b", "e", "\u0301", "/", ".", "..", " ", "%61", "%", "private", "open", "*", max_size=4
)
urls = st.sampled_from(
    ["https://a.example/x", "http://b.a.example", "https://a.example:8/", "https://b.example", "a.example"]
)
scalars = strings | urls | st.integers(-1, 3) | st.booleans() | st.none() | st.sampled_from([1.0, 2.5, "1", "true"])
values = st.recursive(
    scalars, lambda children: st.lists(children, max_size=3) | st.dictionaries(strings, children), max_leaves=3
)
matchers = st.one_of(
    st.fixed_dictionaries({"equals": strings.filter(bool) | st.integers(0, 2) | st.booleans()}),
    st.fixed_dictionaries({"one_of": st.lists(strings | st.integers(0, 2), min_size=1, max_size=3)}),
    st.fixed_dictionaries(
        {"matches": build_text_strategy("a", "B", "e", "/", ".", "*", "?", "[ab]", "%6", max_size=3).filter(bool)}
    ),
    st.fixed_dictionaries({"min": st.integers(0, 1)}, optional={"max": st.integers(1, 2)}),
    st.fixed_dictionaries({"under": st.sampled_from([".", "private", "open", "open/link", "a"])}),
    st.fixed_dictionaries({"host": st.sampled_from(["a.example", "*.a.example", "a.example:8"])}),
)
rules = st.builds(
    lambda verdict, glob, when: {verdict: glob, "when": when},
    st.sampled_from(["allow", "ask", "deny"]),
    st.sampled_from(["tool", "t*", "*"]),
    st.dictionaries(st.sampled_from("xy"), matchers, max_size=2),
)
call_arguments = st.dictionaries(st.sampled_from("xyX"), values)


@property_settings
@given(
    st.lists(rules, max_size=5).flatmap(lambda rule_list: st.tuples(st.just(rule_list), st.permutations(rule_list))),
    call_arguments,
)
def test_strictest_matching_rule_wins_in_any_order(tree, rule_orders, arguments):
    # The reference implementation matches each rule separately, without `RuleIndex`.
    compiled_rules = [CompiledRule(Rule(**rule), tree) for rule in rule_orders[0]]
    matching_verdicts = {
        rule.verdict for rule in compiled_rules if rule.match_arguments(Arguments(arguments, tree)) is not False
    }
    expected = next((verdict for verdict in ("deny", "ask", "allow") if verdict in matching_verdicts), "ask")
    assert [get_verdict(tree, order, arguments) for order in rule_orders] == [expected] * 2


@settings(property_settings, max_examples=400)
@given(matchers, scalars | build_text_strategy("env ", "a", "/", " ", ";", "'"), st.sampled_from(["x", "command"]))
def test_index_skips_no_matching_rule(tree, matcher, value, name):
    index = RuleIndex([CompiledRule(Rule(deny="*", when={name: matcher}), tree)])
    arguments = Arguments({name: value}, tree)
    assert (index.find_first_match(arguments) is None) == (index.rules[0].match_arguments(arguments) is False)


segments = st.lists(
    st.sampled_from(["private", "open", "deep", "link", "deep_link", "back_link", "..", ".", "", "new"]),
    min_size=1,
    max_size=6,
)
PATH_ENCODERS = [
    *(str, str.upper, " {}".format, "{}\n".format, '"{}"'.format, "\u200b{}".format, "file://{}".format),
    *(lambda text: quote(text, safe=""), lambda text: text.replace("/", "\\"), lambda text: text.replace("e", "?")),
]


def join_segments(tree, segments, is_absolute):
    return "/".join([str(tree), *segments] if is_absolute else segments)


def resolve_destinations(tree, path):
    """Resolve `path` as the kernel does, and as a server that normalizes it first does."""
    return [
        os.path.realpath(candidate) + "/" for candidate in (os.path.join(tree, path), os.path.normpath(tree / path))
    ]


@property_settings
@given(segments, st.booleans(), st.sampled_from(PATH_ENCODERS))
def test_no_path_encoding_bypasses_deny(tree, segments, is_absolute, encode_path):
    path = join_segments(tree, segments, is_absolute)
    assume(any(destination.startswith(f"{tree}/private/") for destination in resolve_destinations(tree, path)))
    assume(
        encode_path is not str.upper or not {"link", "deep_link", "back_link"} & set(segments)
    )  # On Linux, LINK is not the symlink `link`.
    assert not bypasses_deny(tree, {"under": "private"}, encode_path(path))


@property_settings
@given(segments, st.booleans())
def test_allowed_path_resolves_inside_directory(tree, segments, is_absolute):
    path = join_segments(tree, ["open", *segments], is_absolute)
    is_inside = all(destination.startswith(f"{tree}/open/") for destination in resolve_destinations(tree, path))
    assert is_inside or not is_allowed(tree, {"under": "open"}, path)


HOSTS = {
    "bad.example": [
        "bad.example",
        "BAD.Example",
        "bad.example.",
        "b%61d.example",
        "ｂad。example",
        "ba\td.exam\xadple",
    ],
    "127.0.0.1": ["127.0.0.1", "127.1", "2130706433", "0x7f000001", "0177.0.0.1", "127.0.0.1.", "[::ffff:127.0.0.1]"],
    "[::1]": ["[::1]", "[0:0:0:0:0:0:0:1]", "[::0001]", "[::0.0.0.1]"],
}


@property_settings
@given(
    st.sampled_from([(host, variant) for host in HOSTS for variant in HOSTS[host]]),
    st.sampled_from(
        ["https://", "http://", "HTTPS://", " https://", "https:", "https:/", "https:\\\\", "https:///", "//", ""]
    ),
    st.sampled_from(["", "", "good.example@", "good.example:443@", "a@good.example@"]),
    st.sampled_from(["", ":", ":443", ":0443", ":8080"]),
    st.sampled_from(["", "/", "/good.example", "?@good.example", "#@good.example", "\\@good.example", "\n"]),
)
def test_no_url_encoding_matches_another_host(tree, host_pair, scheme, user, port, suffix):
    url = scheme + user + host_pair[1] + port + suffix
    assert not bypasses_deny(tree, {"host": host_pair[0]}, url)
    assert not is_allowed(tree, {"host": "good.example"}, url)


DENIED_CASES = [
    *(({"equals": "5"}, "5"), ({"equals": 5}, 5), ({"equals": True}, True), ({"one_of": ["main", 1]}, 1)),
    *(({"min": 5}, 7), ({"max": 0}, 0), ({"matches": "1*"}, "12"), ({"under": "private"}, "private/a")),
    ({"host": "bad.example"}, "https://bad.example"),
]


def build_coercion_strategy(value):
    """Generate the values that a lenient server may coerce to `value`."""
    forms = [value, str(value), str(value).lower(), f" {value} "]
    if isinstance(value, int) or value.isdigit():
        forms += [int(value), float(value), *([bool(value)] if value in (0, 1) else [])]
    return st.recursive(
        st.sampled_from(forms),
        lambda children: (
            st.tuples(values, children).map(list)
            | st.lists(children, min_size=1)
            | children.map(lambda item: {"v": item})
        ),
        max_leaves=3,
    )


@property_settings
@given(
    st.sampled_from(DENIED_CASES).flatmap(lambda case: st.tuples(st.just(case[0]), build_coercion_strategy(case[1])))
)
def test_no_value_type_bypasses_deny(tree, case):
    assert not bypasses_deny(tree, *case)


@property_settings
@given(matchers, st.sampled_from([None, "", " ", [], [[]], {}, {"a": 1}, [None], float("nan"), float("inf")]))
def test_indeterminate_value_fails_closed(tree, matcher, value):
    assert not is_allowed(tree, matcher, value) and not bypasses_deny(tree, matcher, value)
