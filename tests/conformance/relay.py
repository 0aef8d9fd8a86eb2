"""The command that the suite starts for each scenario. It relays the scenario to `suite.py` and awaits the result."""

import os
import socket
import sys

with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as connection:
    scenario = os.environ["MCP_CONFORMANCE_SCENARIO"]
    context = os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}")
    connection.sendall(f"{scenario} {sys.argv[2]} {context}\n".encode())
    sys.exit(connection.makefile().read() or 0)
