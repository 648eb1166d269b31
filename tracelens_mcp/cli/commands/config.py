"""`config CLIENT`: the entry that makes a client start this server."""

import json
from pathlib import Path
from typing import Any

import click

from tracelens_mcp.cli.launch import Launch
from tracelens_mcp.cli.output import complain, say
from tracelens_mcp.cli.settings import Settings, root_option, scheduler_option, toolsets_option

SERVER_NAME = "tracelens"

CONFIG_FILES = {
    "claude-desktop": "claude_desktop_config.json (Settings, Developer, Edit Config), then quit and reopen the app",
    "claude-code": ".mcp.json in your project",
    "cursor": ".cursor/mcp.json in your project, or ~/.cursor/mcp.json for all",
    "vscode": ".vscode/mcp.json in your project",
    "codex": "~/.codex/config.toml",
}


def _variables(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    pairs = [setting.partition("=") for setting in given]
    if not all(equals and name.isascii() and name.isidentifier() for name, equals, _ in pairs):
        raise click.BadParameter("write NAME=VALUE.")
    return {name: value for name, _, value in pairs}


@click.command("config")
@click.argument("client", type=click.Choice(list(CONFIG_FILES), case_sensitive=False))
@click.option("--ssh", metavar="NODE", help="Run the server on this host. Paths are then that host's.")
@click.option("--container", metavar="NAME", help="Run it in this running container. Paths are then the container's.")
@click.option("--runtime", default="docker", show_default=True, help="What runs the container, such as podman.")
@click.option("--venv", metavar="DIR", help="The virtual environment that it is installed in.")
@click.option("--env", "variables", multiple=True, metavar="NAME=VALUE", callback=_variables, help="Repeatable.")
@root_option
@toolsets_option
@scheduler_option
@click.pass_context
def command(context: click.Context, /, client: str, roots: tuple[str, ...], scheduler: str | None, **how: Any) -> None:
    """Print the entry that connects an MCP client.

    The entry goes to standard output, and where to put it to standard error. No file is changed.
    """
    shared = context.ensure_object(Settings)
    launch = Launch(roots=(*shared.roots, *roots), scheduler=scheduler or shared.scheduler, **how)
    say(_toml(launch) if client == "codex" else _json(client, launch))
    for path in (launch.venv or "", *launch.roots):
        if launch.is_remote and Path(path).is_relative_to(Path.home()):
            complain(f"Warning: {path} is in this machine's home folder. If your shell expanded a ~, quote it.")
    complain(f"Merge this into {CONFIG_FILES[client]}.")


def _entry(launch: Launch) -> dict[str, Any]:
    program, *arguments = launch.words()
    entry: dict[str, Any] = {"command": program, "args": arguments}
    if launch.variables and not launch.is_remote:
        entry["env"] = dict(launch.variables)
    return entry


def _json(client: str, launch: Launch) -> str:
    if client == "vscode":
        return json.dumps({"servers": {SERVER_NAME: {"type": "stdio", **_entry(launch)}}}, indent=2)
    return json.dumps({"mcpServers": {SERVER_NAME: _entry(launch)}}, indent=2)


def _toml(launch: Launch) -> str:
    # Older versions of Codex wait 10 s for the start and 60 s for a call.
    entry = {**_entry(launch), "startup_timeout_sec": 60, "tool_timeout_sec": 120}
    if launch.ssh:
        entry["env_vars"] = ["SSH_AUTH_SOCK"]  # Codex withholds it otherwise, and ssh could not reach the key agent
    return "\n".join([f"[mcp_servers.{SERVER_NAME}]", *_toml_pairs(entry)])


def _toml_pairs(table: dict[str, Any]) -> list[str]:
    """JSON's strings, numbers and lists are TOML's too, as long as no character is written as a surrogate pair."""
    return [
        f"{key} = {{ {', '.join(_toml_pairs(value))} }}"
        if isinstance(value, dict)
        else f"{key} = {json.dumps(value, ensure_ascii=False)}"
        for key, value in table.items()
    ]
