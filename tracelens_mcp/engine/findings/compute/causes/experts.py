"""Why a mixture-of-experts layer is slow: how many tokens each expert gets."""

from tracelens_mcp.engine.findings.compute.diagnosis import Diagnose, Diagnosis
from tracelens_mcp.engine.findings.compute.work import Work
from tracelens_mcp.engine.text import plural, size


def few_tokens_each(work: Work) -> Diagnosis | None:
    if not work.is_memory_bound or (load := _load(work)) is None:
        return None
    shorter = " or FP8 weights" if work.sizes.get("weight_dtype", work.sizes["dtype"]) in ("bf16", "fp16") else ""
    return Diagnosis(
        "few tokens for each expert, so reading weights is the cost",
        f"{load}, for which {size(work.sizes['weight_bytes'])} of weights are read.",
        f"{_tune(work)}. More tokens in a step{shorter} would lower the cost of each token further.",
        "An expert's weights are read whole however few tokens it gets, and its tiles are mostly padding.",
    )


def many_tokens_each(work: Work) -> Diagnosis | None:
    if work.limit is None or (load := _load(work)) is None:
        return None
    arch = work.case.arch
    can_shorten = work.sizes["dtype"] in ("bf16", "fp16") and work.unit.cost and work.unit.cost.math != "matrix_fp8"
    shorter = (
        " Multiplying in FP8 would raise the ceiling too."
        if can_shorten and arch and arch.ceiling("matrix_fp8")
        else ""
    )
    return Diagnosis(
        "many tokens for each expert, below a dense GEMM's rate",
        f"{load}: enough for each to run as a full-speed GEMM.",
        f"{_tune(work)}. One dense GEMM of that size shows what is possible.{shorter}",
        "Fused expert kernels default to the small tiles that suit decoding, and the busiest expert sets the time.",
    )


CAUSES: tuple[Diagnose, ...] = (few_tokens_each, many_tokens_each)


def _load(work: Work) -> str | None:
    sizes = work.sizes
    if work.model == "moe":
        each = sizes["tokens"] * sizes["top_k"] / max(sizes["active_experts"], 1)
        return (
            f"{plural(sizes['tokens'], 'token')}, top-{sizes['top_k']}, over {sizes['experts']} experts is about "
            f"{each:,.0f} for each one in use"
        )
    if work.model == "grouped_gemm" and sizes.get("G") and [len(each.dims) for each in work.operands[:2]] == [2, 3]:
        return f"{plural(sizes['M'], 'row')} over {sizes['G']} groups is about {sizes['M'] / sizes['G']:,.0f} for each"
    return None


def _tune(work: Work) -> str:
    if work.library in ("AITER", "CK"):
        return "tune AITER's fused MoE for this token count and these sizes (a row in its tuned_fmoe.csv)"
    if work.runs(r"^fused_moe_kernel"):
        return "tune the Triton kernel's tiles for this token count and GPU (vLLM's benchmark_moe.py --tune)"
    return "tune the expert kernel's tile for this token count, or compare the framework's other MoE backends"
