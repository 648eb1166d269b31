"""`analyze TRACE -o DIR`: the main job, under a shorter name."""

from tracelens_mcp.cli.tool_command import tool_command

command = tool_command("write_analysis", name="analyze")
