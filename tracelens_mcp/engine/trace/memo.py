"""Results kept on the object they were computed from, so that they go when it does."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar


class HasMemo(Protocol):
    @property
    def memo(self) -> dict[Hashable, Any]: ...


OwnerT = TypeVar("OwnerT", bound=HasMemo)
P = ParamSpec("P")
R = TypeVar("R")


def memoised(function: Callable[Concatenate[OwnerT, P], R]) -> Callable[Concatenate[OwnerT, P], R]:
    """For functions of a Trace or View and hashable arguments. Callers must not change what they get."""

    @functools.wraps(function)
    def recall(owner: OwnerT, /, *args: P.args, **kwargs: P.kwargs) -> R:
        key = (function, args, tuple(kwargs.items()))
        memo = owner.memo  # another thread may replace it meanwhile, to evict its owner
        result: R = memo[key] if key in memo else memo.setdefault(key, function(owner, *args, **kwargs))
        return result

    return recall
