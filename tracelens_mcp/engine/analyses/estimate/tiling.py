"""How a matrix product's output divides into tiles, and the tiles into waves over the compute units."""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from tracelens_mcp.engine.costs.dtypes import SIZES
from tracelens_mcp.engine.costs.model import Cost

VECTOR_BYTES = 16  # the widest load, which fast GEMM kernels need every row to start on


class Product(NamedTuple):
    """`batch` independent products of (m, k) by (k, n)."""

    batch: int
    m: int
    n: int
    k: int


@dataclass(frozen=True)
class Tiling:
    """One tile at a time on each compute unit."""

    product: Product
    tile_m: int
    tile_n: int
    compute_units: int
    split_k: int = 1

    @property
    def tiles(self) -> int:
        return (
            self.product.batch * ceil(self.product.m / self.tile_m) * ceil(self.product.n / self.tile_n) * self.split_k
        )

    @property
    def waves(self) -> int:
        return ceil(self.tiles / self.compute_units)

    @property
    def tile_fill(self) -> float:
        """Tile quantisation: the share of the tiles' area that is output, not padding."""
        batch, m, n, _ = self.product
        return batch * m * n * self.split_k / (self.tiles * self.tile_m * self.tile_n)

    @property
    def wave_fill(self) -> float:
        """Wave quantisation: the share of the compute units that have a tile, over all waves."""
        return self.tiles / (self.waves * self.compute_units)


def misaligned(cost: Cost) -> dict[str, int]:
    """A GEMM's contiguous dimensions whose rows are no multiple of 16 bytes, each with the next size that is."""
    sizes = cost.parameters
    if cost.model != "gemm" or sizes["dtype"] not in SIZES:
        return {}
    step = max(int(VECTOR_BYTES / SIZES[sizes["dtype"]]), 1)
    a_layout, b_layout = sizes.get("transposes") or "NN"
    contiguous = {"N", "M" if a_layout == "T" else "K", "K" if b_layout == "T" else "N"}
    return {
        name: ceil(sizes[name] / step) * step for name in sorted(contiguous) if sizes[name] % step and sizes[name] > 1
    }
