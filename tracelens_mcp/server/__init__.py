"""The MCP front. Importing this package does not import the SDK."""
