"""Why attention over a paged KV cache is slow: whether it streams the cache or multiplies."""

from tracelens_mcp.engine.findings.compute.diagnosis import Diagnose, Diagnosis
from tracelens_mcp.engine.findings.compute.work import Work, function_name
from tracelens_mcp.engine.text import plural, size


def reading_the_cache(work: Work) -> Diagnosis | None:
    if work.model != "paged_attention" or not work.is_memory_bound:
        return None
    sizes = work.sizes
    shorter = "" if sizes["cache_dtype"] == "fp8" else " An FP8 cache (--kv-cache-dtype) would halve the bytes too."
    return Diagnosis(
        "the KV cache is read below full bandwidth",
        f"A call reads {size(sizes['cache_bytes'])} of {sizes['cache_dtype']} cache for "
        f"{plural(round(sizes['tokens']), 'token')}, with {plural(sizes['Hkv'], 'KV head')}.",
        f"{_other_backends(work)}, and try a larger page (block) size.{shorter}",
        "Decoding gathers each sequence's pages once. Few sequences, short contexts or small pages leave too few "
        "loads in flight.",
    )


def long_prefill(work: Work) -> Diagnosis | None:
    if work.model != "paged_attention" or work.limit is None:
        return None
    sizes = work.sizes
    return Diagnosis(
        "prefill attention below the matrix units' rate",
        f"A call scores {plural(round(sizes['tokens']), 'token')} with {sizes['Hq']} heads of {sizes['dqk']}, so "
        "arithmetic limits it.",
        f"{_other_backends(work)}.",
        "One kernel for both prefill and decode has tiles that suit neither, and it gathers its keys from pages.",
    )


CAUSES: tuple[Diagnose, ...] = (reading_the_cache, long_prefill)


def _other_backends(work: Work) -> str:
    known = ("AITER", "Triton") if work.vendor == "amd" else ("FlashInfer", "FlashAttention", "Triton")
    in_use = f"{work.library} {work.source}".lower()  # AITER has Triton kernels, which only their caller tells
    others = ", ".join(backend for backend in known if backend.lower() not in in_use)
    listed = f" ({others})" if others else ""
    return f"compare {function_name(work.kernel)} with the server's other attention backends{listed}"
