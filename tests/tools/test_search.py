import pytest
from hypothesis import given
from hypothesis import strategies as st

from doorkeep.calls import Tool
from doorkeep.tools.names import build_model_name
from doorkeep.tools.search import ToolIndex
from support.project import define_tool


def create_tool(label, description="", **properties):
    server, name = label.split(".", 1)
    return Tool(server, name, define_tool(name, description=description, properties=properties))


TOOLS = [
    create_tool("billing.list_invoices", "List invoices. Pass one of them to send_invoice to send the invoice."),
    create_tool("billing.send_invoice", "Mail it to the customer."),
    create_tool("billing.delete_invoice", "Delete an invoice."),
    create_tool("billing.refundPayment", "Pay it back.", reason={"enum": ["fraud", "duplicate"]}),
    create_tool("shop.delete_invoice", "Delete an invoice."),
    create_tool("shop.changelog", "What happened to an order."),
    create_tool("shop.about", ""),
    create_tool("disk.read", "Read a file.", encoding={"description": "Such as latin1."}),
    create_tool("disk.ls", "The names in a directory."),
    create_tool("net.download", "Download a URL."),
    create_tool("tracker.details", "All the fields of an issue."),
    create_tool("world.meteo", "Prévisions météo. Прогноз погоды. 查询城市的天气预报。मौसम 날씨를 알려줍니다"),
]
INDEX = ToolIndex(TOOLS)


def search_labels(query, limit=5):
    return [tool.label for tool in INDEX.search_tools(query, limit)]


@pytest.mark.parametrize("expected_tool", TOOLS, ids=lambda tool: tool.label)
def test_exact_name_ranks_first(expected_tool):
    assert INDEX.search_tools(expected_tool.name)[0].name == expected_tool.name
    for name in (expected_tool.label, build_model_name(expected_tool.server, expected_tool.name)):
        assert INDEX.search_tools(name)[0] is expected_tool
        assert INDEX.search_tools(f"List the invoices, and read a file, but first use `{name}`.")[0] is expected_tool


@pytest.mark.parametrize(
    ("query", "label"),
    [
        ("sending invoices", "billing.send_invoice"),  # The name has more weight than the description.
        ("refund", "billing.refundPayment"),
        ("fraud", "billing.refundPayment"),
        ("latin1", "disk.read"),
        ("shop delete_invoice", "shop.delete_invoice"),
        ("erase shop invoice", "shop.delete_invoice"),
        ("changes", "shop.changelog"),
        ("folder", "disk.ls"),
        ("Summarise https://example.com/news", "net.download"),
        ("Summarise notes/monday.txt", "disk.read"),
        ("Summarise ~/notes", "disk.ls"),
        ("Summarise ABC-12", "tracker.details"),
        ("PREVISIONS", "world.meteo"),
        ("ПРОГНОЗ на завтра", "world.meteo"),
        ("明天的天气怎么样", "world.meteo"),
        ("आज का मौसम", "world.meteo"),
        ("오늘 날씨는", "world.meteo"),
        ('NOT "refund* AND (name:^ NEAR/2 {', "billing.refundPayment"),
    ],
)
def test_best_match_ranks_first(query, label):
    assert search_labels(query)[0] == label


def test_exact_token_outranks_synonym():
    index = ToolIndex([create_tool("a.remove_row"), create_tool("a.delete_row")])
    assert [tool.name for tool in index.search_tools("delete")] == ["delete_row", "remove_row"]
    assert [tool.name for tool in index.search_tools("remove")] == ["remove_row", "delete_row"]


@pytest.mark.parametrize("query", ["", " ", "zebra", "it is about the", '"*(', "\x00\ud800"])
def test_tools_without_matching_tokens_are_omitted(query):
    assert search_labels(query) == []


def test_request_matches_before_or_after_long_pasted_text():
    pasted_text = " ".join(f"line{number}" for number in range(100_000))
    assert (
        search_labels(f"Refund this: {pasted_text}")
        == search_labels(f"{pasted_text} Refund that.")
        == ["billing.refundPayment"]
    )


def test_ties_preserve_order_and_limit_applies():
    tools = [create_tool(f"server{number}.ping") for number in range(20)]
    assert ToolIndex(tools).search_tools("pings", 3) == ToolIndex(tools).search_tools("ping", 3) == tools[:3]
    assert ToolIndex([]).search_tools("ping") == []


@pytest.mark.parametrize("properties", [None, [], "text", {"a": True}, {"a": {"description": 3, "enum": None}}])
def test_malformed_schema_does_not_hide_tool(properties):
    malformed_tool = Tool("a", "b", {"title": "Zebra", "inputSchema": {"properties": properties}})
    assert ToolIndex([malformed_tool]).search_tools("zebra") == [malformed_tool]


@given(st.text(st.characters()), st.text(st.characters()), st.text(st.characters()))
def test_arbitrary_text_is_accepted_in_tools_and_queries(name, description, query):
    expected_tool = create_tool(f"any.{name}", f"{description} zebra")
    results = ToolIndex([*TOOLS, expected_tool]).search_tools(f"{query} zebra", 50)
    assert results.count(expected_tool) == 1
