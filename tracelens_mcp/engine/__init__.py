"""Everything that computes. It returns typed values, never prints and knows nothing of MCP."""
