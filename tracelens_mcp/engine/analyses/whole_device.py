"""The whole recording of a view's device, for figures that a scope must select from but not change."""

from tracelens_mcp.engine.scope import Scope
from tracelens_mcp.engine.trace.columns import Mask
from tracelens_mcp.engine.trace.memo import memoised
from tracelens_mcp.engine.trace.steps import steady_steps
from tracelens_mcp.engine.trace.trace import Trace
from tracelens_mcp.engine.trace.view import FOREVER, View


def whole_device(view: View) -> View:
    """The view itself where it is already whole, so that what it has worked out is used again."""
    if view.steps is None and view.window == (0, FOREVER):
        return view
    return _unscoped(view.trace, view.device_id, view.scope.context_tokens)


def steady_of(view: View) -> Mask:
    return _steady(view.trace, view.device_id)


@memoised
def _unscoped(trace: Trace, device: int | None, context_tokens: int | None) -> View:
    return View(trace, Scope(device=device, context_tokens=context_tokens))


@memoised
def _steady(trace: Trace, device: int | None) -> Mask:
    return steady_steps(trace.recording, device)
