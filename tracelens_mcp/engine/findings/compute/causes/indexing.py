"""Why a gather, a scatter or an embedding is slow."""

from tracelens_mcp.engine.findings.compute.causes.settings import compile_it, fuse_it
from tracelens_mcp.engine.findings.compute.diagnosis import Diagnose, Diagnosis
from tracelens_mcp.engine.findings.compute.work import Work
from tracelens_mcp.engine.text import size

_BATCHED_TABLES = "FBGEMM's table-batched embeddings (TorchRec)"
_RANDOM_ACCESS = "The roofline assumes sequential access, which random indices cannot reach."


def sorted_scatter(work: Work) -> Diagnosis | None:
    if not work.runs("indexing_backward_kernel"):
        return None
    return Diagnosis(
        "an accumulating index_put, which serialises repeated indices",
        "It ran on indexing_backward_kernel, the gradient of x[indices].",
        "index with torch.index_select or F.embedding in the forward pass, whose gradients add in parallel.",
        "That kernel sorts the indices, then one warp adds up all the rows that share an index.",
    )


def embedding_gradient(work: Work) -> Diagnosis | None:
    if work.model != "embedding" or not work.sizes.get("backward"):
        return None
    table_bytes, kernels = work.sizes["table_bytes"], round(work.kernels_per_call)
    gradient = f"a dense gradient of {size(table_bytes)}" if table_bytes else "a dense gradient"
    how = f"sorting them first, in {kernels} kernels" if kernels > 1 else "in one kernel"  # few are not sorted
    sparse = "pass sparse=True if the optimizer takes sparse gradients (SGD, Adagrad, SparseAdam)"
    return Diagnosis(
        "a dense embedding gradient",
        f"It sums the rows of {work.operands.at(1).numel:,} indices into {gradient}, {how}.",
        f"{sparse}, or use {_BATCHED_TABLES}, which update the rows in the backward pass."
        if _is_bag(work)
        else f"{compile_it(work, ', which adds the rows without sorting')}; for a very large table, {sparse}.",
        "To make the sum repeatable, partial sums go through memory. Other ops then zero and update the whole "
        "gradient, however few rows were used.",
    )


def scattered_access(work: Work) -> Diagnosis | None:
    table = work.operands.at(0)
    if work.unit.category not in ("indexing", "embedding") or not work.unit.name.startswith("aten::") or not table.dims:
        return None
    why = f"It follows indices into a {table.dims} tensor of {size(table.bytes)}."
    mechanism = "Memory is fetched in whole cache lines, and writes to a repeated index wait for each other."
    if not _moves_rows(work):
        fix = "sort and deduplicate the indices, and move whole rows (index_select, index_add_), not single elements."
        return Diagnosis("scattered reads and writes", why, fix, mechanism, _RANDOM_ACCESS)
    fix = f"look all tables up in one launch with {_BATCHED_TABLES}" if _is_bag(work) else fuse_it(work)
    shorter = ", or keep the rows in 16 bits" if table.dtype == "fp32" else ""
    return Diagnosis("whole rows at scattered places", why, f"{fix}{shorter}.", mechanism, _RANDOM_ACCESS)


CAUSES: tuple[Diagnose, ...] = (sorted_scatter, embedding_gradient, scattered_access)


def _is_bag(work: Work) -> bool:
    return "embedding_bag" in work.unit.name


def _moves_rows(work: Work) -> bool:
    if work.unit.category == "embedding" or work.runs("vectorized_gather_kernel"):
        return True
    rank, axis = len(work.operands.at(0).dims), work.operands.integer(1)
    is_by_slice = work.unit.name.startswith(("aten::index_select", "aten::index_add", "aten::index_copy"))
    return is_by_slice and axis is not None and axis % rank < rank - 1
