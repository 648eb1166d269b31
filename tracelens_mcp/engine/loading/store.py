"""Gets an input's tables from memory, else the cache, else a parser process."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence

from tracelens_mcp.engine import limits
from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.loading.cache import Cache
from tracelens_mcp.engine.loading.parsing import Parsed, Source, parse
from tracelens_mcp.engine.loading.pool import POLL_S, Pool
from tracelens_mcp.engine.progress import check_cancelled
from tracelens_mcp.engine.trace.tables import Recording
from tracelens_mcp.engine.trace.trace import Trace

HEAVY_INPUT_BYTES = 2 * 2**20
WORKING_SET_FACTOR = 3  # views and memoised analyses take about twice a trace's tables again
MAX_RESIDENT_TRACES = 32
MAX_UNCACHED_INPUTS = 4


class Store:
    def __init__(self) -> None:
        self.cache = Cache()
        self.pool = Pool()
        self._lock = threading.Lock()
        self._working: set[Hashable] = set()
        self._changed = threading.Condition(self._lock)
        self._resident: OrderedDict[Hashable, tuple[Trace, int]] = OrderedDict()
        self._uncached: OrderedDict[str, Parsed] = OrderedDict()

    def parse_all(self, sources: Sequence[Source]) -> list[Parsed | TraceLensError]:
        """Each input's summaries, parsing only those that the cache lacks."""
        with self._exclusive(tuple(source.key for source in sources)):
            outcomes: dict[str, Parsed | TraceLensError] = {}
            for source in sources:
                if known := self._known(source.key):
                    outcomes[source.key] = known
            if missing := [source for source in sources if source.key not in outcomes]:
                label = f"Reading {missing[0].path.name if len(missing) == 1 else f'{len(missing)} files'}"
                heavy = sum(source.size_bytes for source in missing) > HEAVY_INPUT_BYTES
                fresh = self.pool.map(parse, [(source, self.cache.folder) for source in missing], label, heavy)
                for source, outcome in zip(missing, fresh, strict=True):
                    outcomes[source.key] = outcome
                    if isinstance(outcome, Parsed) and outcome.uncached:
                        self._hold(source.key, outcome)
                self.cache.prune(keep=list(outcomes))
            return [outcomes[source.key] for source in sources]

    def recording(self, source: Source, position: int) -> Recording:
        """An entry that is damaged, or was evicted meanwhile, is built again."""
        for _ in range(3):
            if recording := self.cache.read(source.key, position):
                return recording
            (outcome,) = self.parse_all([source])
            if isinstance(outcome, TraceLensError):
                raise outcome
            if outcome.uncached:
                return outcome.uncached[position]
        raise TraceLensError(
            "internal", f"The cache in {self.cache.folder} loses what is written to it. Set TRACELENS_CACHE_DIR."
        )

    def resident(self, key: Hashable, build: Callable[[], Trace]) -> Trace:
        """The trace kept under this key, built if need be. The least recently used make room for it."""
        with self._exclusive(key):
            with self._lock:
                if key in self._resident:
                    self._resident.move_to_end(key)
                    return self._resident[key][0]
            trace = build()
            with self._lock:
                self._resident[key] = (trace, WORKING_SET_FACTOR * trace.nbytes)
                while len(self._resident) > 1 and (
                    len(self._resident) > MAX_RESIDENT_TRACES
                    or sum(size for _, size in self._resident.values()) > limits.MEMORY_BYTES.value
                ):
                    # Views in the memo point back at the trace; without them it is freed at once.
                    self._resident.popitem(last=False)[1][0].memo = {}
            return trace

    def _known(self, key: str) -> Parsed | None:
        summaries = self.cache.summaries(key)
        return Parsed(summaries) if summaries else self._uncached.get(key)

    def _hold(self, key: str, parsed: Parsed) -> None:
        with self._lock:
            self._uncached[key] = parsed
            if len(self._uncached) > MAX_UNCACHED_INPUTS:
                self._uncached.popitem(last=False)

    @contextlib.contextmanager
    def _exclusive(self, key: Hashable) -> Iterator[None]:
        """Calls that want the same thing take turns, so that the second finds it done."""
        with self._changed:
            while key in self._working:
                self._changed.wait(POLL_S)
                check_cancelled()
            self._working.add(key)
        try:
            yield
        finally:
            with self._changed:
                self._working.discard(key)
                self._changed.notify_all()
