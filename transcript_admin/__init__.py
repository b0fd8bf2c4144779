"""For operators: reports on a store, and the command, inspector and MCP server that show them."""
