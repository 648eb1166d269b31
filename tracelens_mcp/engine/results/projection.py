"""A run as it is predicted on another GPU or at another batch size."""

from typing import Literal

from tracelens_mcp.engine.results.base import Model, Percent

Limit = Literal["host", "compute", "memory_bandwidth", "communication", "copies"]


class MissingType(Model):
    """A math type that the run uses and the target GPU has no rate for."""

    math: str
    runs_as: str | None
    """The type that the prediction takes in its place. Null if there is none, and the prediction is then too low."""


class Projection(Model):
    """What a `gpu` or `batch_scale` change predicts, beyond the times."""

    recorded_gpu: str | None
    gpu: str | None
    batch_scale: float
    recorded_batch_size: int | None
    """Null where the shapes do not tell it."""
    throughput_ratio: float | None
    """Samples a second, as a multiple of the recorded job's. Both leave out warm-up and any known profiler cost."""
    samples_per_s: float | None
    """Likewise, on this GPU, with one batch a step."""
    limited_by: Limit | None
    """What takes most of that step. Null where it is idle time whose cause the trace does not show."""
    modelled_pct: Percent
    """Of the GPU time, what was predicted from its cost. The rest goes by its name, and widens the range."""
    missing_types: list[MissingType]
    peak_memory_bytes: int | None
    """Predicted, of tensors. Other changes than the batch's are not counted. Null without memory events."""
    memory_bytes: int | None
    """What the GPU has for it."""
    fits: bool | None
    fits_basis: str
    """What `fits` rests on, or why it is null."""
