"""Error responses that leave the outcome of a call unknown, and those that do not."""

import mcp_types as mcp
import pytest

from support.endpoint import call_reply
from support.faulty_peer import CONNECTION_MODES

MESSAGE = "Upstream did not respond"


def build_arguments(code, http_status=None):
    return {"error": {"code": code, "message": MESSAGE}, "fault": http_status}


@pytest.mark.parametrize(
    ("connection_mode", "code", "http_status"),
    [
        *((connection_mode, mcp.REQUEST_TIMEOUT, None) for connection_mode in CONNECTION_MODES),
        ("legacy-stdio", mcp.CONNECTION_CLOSED, None),
        ("modern-http", mcp.CONNECTION_CLOSED, None),
        ("legacy-http", mcp.REQUEST_TIMEOUT, 504),
        ("legacy-http", mcp.INVALID_PARAMS, 502),
        ("legacy-http", mcp.URL_ELICITATION_REQUIRED, 500),
        ("modern-http", 1234, 503),
        ("modern-http", mcp.HEADER_MISMATCH, 502),
    ],
)
async def test_write_with_unknown_outcome_is_not_resent_without_approval(
    project, create_peer, connection_mode, code, http_status
):
    peer = create_peer(connection_mode)
    write = call_reply("peer__write", build_arguments(code, http_status))
    project.add_replies(write, write, "Done.")
    result = await project.run(allow=["peer.write"])
    assert (result.status, len(peer.calls)) == ("paused", 1)
    assert "outcome is unknown" in project.get_tool_results()[0]
    assert MESSAGE in project.get_tool_results()[0]


@pytest.mark.parametrize(
    ("code", "http_status"), [(mcp.INVALID_PARAMS, None), (mcp.INVALID_PARAMS, 400), (mcp.CONNECTION_CLOSED, 429)]
)
async def test_rejected_write_is_an_error(project, create_peer, code, http_status):
    create_peer("modern-http")
    async with project.create_host() as host:
        result = await host.call("peer.write", build_arguments(code, http_status))
    assert result.outcome == "error"
    assert MESSAGE in result.text


async def test_timed_out_read_is_retried_once(project, create_peer):
    peer = create_peer("legacy-stdio")
    project.add_replies(call_reply("peer__read", build_arguments(mcp.REQUEST_TIMEOUT)), "Done.")
    await project.run()
    assert len(peer.calls) == 2
    assert MESSAGE in project.get_tool_results()[0]
