"""The tools. A module here that defines `TOOL` is one; both fronts and the reference page derive from it.

These modules are imported to list the tools, so they import the engine inside `run`.
"""

import functools
import importlib
import pkgutil

from tracelens_mcp.tools.framework.definition import TOOLSETS, AnyTool


@functools.cache
def all_tools() -> dict[str, AnyTool]:
    modules = [importlib.import_module(found.name) for found in pkgutil.iter_modules(__path__, f"{__name__}.")]
    tools: list[AnyTool] = [module.TOOL for module in modules if hasattr(module, "TOOL")]
    return {tool.name: tool for tool in sorted(tools, key=lambda tool: (TOOLSETS.index(tool.toolset), tool.name))}
