"""The MCP client: transports, the protocol, OAuth, and workarounds for real servers."""
