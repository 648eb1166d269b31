"""A tool, defined once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar, get_args

from tracelens_mcp.engine.loading.workspace import Workspace
from tracelens_mcp.engine.results.base import Result
from tracelens_mcp.tools.framework.arguments import Arguments, UntitledSchema

Toolset = Literal["core", "system", "explore", "compare", "distributed", "export", "kernel"]
TOOLSETS: tuple[Toolset, ...] = get_args(Toolset)

ArgumentsT = TypeVar("ArgumentsT", bound=Arguments)
ResultT = TypeVar("ResultT", bound=Result)


@dataclass(frozen=True)
class Tool(Generic[ArgumentsT, ResultT]):
    name: str
    title: str
    description: str
    """When to use it and what it gives. It must work without the server's instructions."""
    toolset: Toolset
    arguments: type[ArgumentsT]
    result: type[ResultT]
    run: Callable[[ArgumentsT, Workspace], ResultT]
    render: Callable[[ResultT], str]
    """The result as Markdown. Paging, warnings and the next call are added for it."""
    positional: tuple[str, ...] = ("trace",)
    """The arguments that the command line takes without a flag."""
    writes_files: bool = False

    @property
    def command(self) -> str:
        """Its name on the command line."""
        return self.name.replace("_", "-")

    @property
    def positional_arguments(self) -> list[str]:
        """`positional`, less the default `trace` where the tool takes none."""
        return [name for name in self.positional if name in self.arguments.model_fields]

    def output_schema(self) -> dict[str, Any]:
        return self.result.model_json_schema(mode="serialization", schema_generator=UntitledSchema)


AnyTool = Tool[Any, Any]
