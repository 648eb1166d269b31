"""Adam's update as one pass over the parameters for each term, by `_foreach_` ops or tensor by tensor."""

from collections.abc import Sequence

from tracelens_mcp.engine.analyses.fusion.match import AroundAnchor, Match, streamed, walk
from tracelens_mcp.engine.analyses.fusion.ops import Op, Role, shape_of

_TERMS = ("mul", "add", "lerp", "addcmul", "sqrt", "div", "maximum")
_MOST_TERMS = 10
_PASSES = 7  # reads the parameter, its gradient and two moments; writes all but the gradient


def _term(op: Op) -> str:
    return op.name.removeprefix("_foreach_")


def _match(ops: Sequence[Op], at: int) -> Match | None:
    update = ops[at]
    by_list = update.role is Role.FOREACH

    def is_term(op: Op) -> bool:
        return op.role is update.role and _term(op) in _TERMS and (by_list or op.covers(update.elements))

    before = walk(ops, at, -1, is_term, _MOST_TERMS)
    terms = [_term(ops[index]) for index in before]
    if "addcmul" not in terms or "sqrt" not in terms:
        return None
    first_moment = terms[: terms.index("addcmul")]
    if "lerp" not in first_moment and first_moment.count("mul") < 2:
        return None  # RMSprop or Adagrad
    parameter_bytes = update.size("output_bytes")
    assumption = next(iter(update.cost.assumptions), None) if update.cost else None
    listed = f"{'about ' if assumption else ''}{(update.elements or 0) / 1e6:.4g} M parameters"
    shape = listed if by_list and update.elements else shape_of(update.largest)
    return Match(
        "optimizer",
        [*before, at],
        update.place,
        shape,
        "high",
        "the fused one: pass fused=True to torch.optim.Adam or AdamW",
        streamed("optimizer", _PASSES * parameter_bytes or None, kernels=int(by_list)),
        assumption=assumption,
    )


PATTERN = AroundAnchor(lambda op: _term(op) == "addcdiv", _MOST_TERMS, _match)
