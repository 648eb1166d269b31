"""What the annotation of a step says: torch.profiler's, vLLM's, SGLang's and ATOM's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Phase = Literal["prefill", "decode", "mixed"]

_NUMBER = r"\d{1,18}"
PROFILER_STEP = re.compile(rf"ProfilerStep#({_NUMBER})")
_VLLM = re.compile(rf"execute_(?:\d+_)?context_({_NUMBER})\((\w*)\)_generation_({_NUMBER})\((\w*)\)")
_BRACKETED = re.compile(r"step\[([A-Z_]+)\b(.*)\]|(prefill|decode)\[(bs=.*)\]")
_SGLANG_PHASES: dict[str, Phase] = {"DECODE": "decode", "EXTEND": "prefill", "MIXED": "mixed"}


@dataclass(frozen=True)
class ServingStep:
    phase: Phase | None
    requests: int | None
    tokens: int | None
    statistics: Mapping[str, int] = field(default_factory=dict)
    """Sums over prefill (`c_`) and decode (`g_`) requests of new tokens `sq`, context `sk`, `sqsq` and `sqsk`."""


def parse_serving_step(name: str) -> ServingStep | None:
    if found := _VLLM.fullmatch(name):
        prefills, decodes = int(found[1]), int(found[3])
        statistics = _vllm_group("c", found[2]) | _vllm_group("g", found[4])
        phase: Phase | None = "mixed" if prefills and decodes else "prefill" if prefills else "decode"
        tokens = statistics["c_sq"] + statistics["g_sq"] if {"c_sq", "g_sq"} <= statistics.keys() else None
        return ServingStep(phase if prefills or decodes else None, prefills + decodes, tokens, statistics)
    if found := _BRACKETED.fullmatch(name):
        values = {key: int(value) for key, value in re.findall(rf"(\w+)=({_NUMBER})", found[2] or found[4] or "")}
        statistics = {key: value for key, value in values.items() if key.startswith(("c_", "g_"))}
        phase = _SGLANG_PHASES.get(found[1]) if found[1] else "prefill" if found[3] == "prefill" else "decode"
        scheduled = statistics.get("c_sq", 0) + statistics.get("g_sq", 0)
        tokens = values.get("toks") or values.get("tok") or scheduled or None
        return ServingStep(
            phase, values.get("bs"), tokens or (values.get("bs") if phase == "decode" else None), statistics
        )
    return None


def _vllm_group(prefix: str, text: str) -> dict[str, int]:
    if plain := re.match(_NUMBER, text):
        return {f"{prefix}_sq": int(plain[0])}
    return {f"{prefix}_{key}": int(value) for key, value in re.findall(rf"([a-z]+)({_NUMBER})", text)}
