"""A conforming SDK server for legacy and modern protocol versions. As a script, it serves stdio."""

import threading
from contextlib import contextmanager
from typing import Annotated, Literal

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Elicit, ListRoots, MCPServer, Resolve
from mcp_types import ListRootsResult, ToolAnnotations
from pydantic import BaseModel, Field

READ_ONLY = ToolAnnotations(read_only_hint=True)


class Order(BaseModel):
    name: str
    count: int = Field(2, ge=1, le=9)
    size: Literal["small", "large"]
    gift: bool


def build_server():
    server = MCPServer("peer", instructions="Count in whole numbers.")
    cancellations = []

    def elicit_order() -> Elicit[Order]:
        return Elicit("What would you like?", Order)

    def request_roots() -> ListRoots:
        return ListRoots()

    @server.tool("add", annotations=READ_ONLY)
    def add_numbers(a: int, b: int) -> int:
        return a + b

    @server.tool("count", annotations=READ_ONLY)
    async def report_count(context: Context) -> str:
        await context.report_progress(1, 2, "half way")
        await anyio.sleep(0.05)
        return "counted"

    @server.tool("stall", annotations=READ_ONLY)
    async def block_until_cancelled(context: Context) -> str:
        try:
            await context.report_progress(0)
            await anyio.sleep_forever()
        finally:
            cancellations.append(True)

    @server.tool(annotations=READ_ONLY)
    async def wait_for_cancellation() -> str:
        while not cancellations:
            await anyio.sleep(0.01)
        return f"cancelled: {cancellations.pop()}"

    @server.tool("order", annotations=READ_ONLY)
    def create_order(order: Annotated[Order, Resolve(elicit_order)]) -> str:
        return f"ordered {order.count} {order.size} for {order.name}, gift {order.gift}"

    @server.tool(annotations=READ_ONLY)
    async def order_with_legacy_elicitation(context: Context) -> str:
        return (await context.elicit("What would you like?", Order)).action

    @server.tool("roots", annotations=READ_ONLY)
    def list_roots(result: Annotated[ListRootsResult, Resolve(request_roots)]) -> str:
        return " ".join(str(root.uri) for root in result.roots)

    @server.resource("note://today", name="today", description="Today's note")
    def read_today_note() -> str:
        return "Water the plants."

    @server.resource("note://day/{day}", name="on_day")
    def read_day_note(day: str) -> str:
        return f"Nothing on {day}."

    @server.prompt("greet", description="Greet someone")
    def build_greeting(name: str) -> str:
        return f"Say hello to {name}."

    return server


@contextmanager
def serve_app(app):
    """Serve `app` on a loopback port in a thread, and yield its base URL."""
    config = uvicorn.Config(app, port=0, log_config=None, log_level="critical", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    with config.bind_socket() as listener:
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join()


if __name__ == "__main__":
    build_server().run()
