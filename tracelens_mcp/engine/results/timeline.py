"""Where a device's time went."""

from tracelens_mcp.engine.results.base import Micros, Model, Paged, Pictured
from tracelens_mcp.engine.results.scope import Scoped

PARTS = ("total_us", "computation_us", "exposed_comm_us", "exposed_memcpy_us", "idle_us")


class Breakdown(Model):
    total_us: Micros
    """First counted GPU event to the end of the last: computation + exposed_comm + exposed_memcpy + idle."""
    computation_us: Micros
    """A kernel or memset was running, collectives aside."""
    exposed_comm_us: Micros
    """A collective was running and no computation."""
    exposed_memcpy_us: Micros
    """Only a copy was running."""
    busy_us: Micros
    idle_us: Micros
    total_comm_us: Micros
    """A collective was running, hidden or not."""
    total_memcpy_us: Micros

    def share_pct(self, time_us: float) -> float | None:
        return 100 * time_us / self.total_us if self.total_us else None


class DeviceBreakdown(Breakdown):
    rank: int | None
    device: int


class Spread(Model):
    """One part of the timeline, over the GPUs of all ranks."""

    part: str
    min_us: Micros
    min_rank: int | None
    median_us: Micros
    max_us: Micros
    max_rank: int | None


class TimelineBreakdown(Breakdown, Scoped, Pictured, Paged[DeviceBreakdown]):
    """The figures are the scope's. There is a row per GPU where there are several."""

    spread: list[Spread] | None = None
    """With `all_ranks`, which also gives a row for each GPU of each rank."""
    strip_picture: str | None = None
    """With `plot`: activity over time, beside `picture`'s time by category."""

    def pictures(self) -> list[str]:
        return [path for path in (self.picture, self.strip_picture) if path]
