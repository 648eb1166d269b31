"""The batch size and mode that a graph was captured for."""

import re
from dataclasses import dataclass

from tracelens_mcp.engine.trace.step_names import ServingStep

CAPTURE_ANNOTATION = r"capture_(\d{1,9})_([A-Za-z_]{1,40})"
_BATCH_IN_FILE_NAME = re.compile(r"(?:^|[^a-z])bs_?(\d{1,9})", re.IGNORECASE)
_PIECEWISE_BY_MODE = {"FULL": False, "DECODE": False, "PIECEWISE": True}


@dataclass(frozen=True)
class Label:
    batch: int | None = None
    piecewise: bool | None = None
    counts_requests: bool = False
    """SGLang sizes its decode graphs in requests, which speculation makes fewer than the tokens."""

    def needed_by(self, step: ServingStep) -> int | None:
        """The least batch that holds the step, in this label's unit."""
        if step.padded_requests and step.requests:
            return step.padded_requests if self.counts_requests else step.padded_tokens(step.padded_requests)
        return step.requests if self.counts_requests else step.tokens

    def tokens_in(self, step: ServingStep) -> int | None:
        """The tokens that the graph computes for the step, padding included."""
        return step.padded_tokens(self.batch) if self.batch and self.counts_requests else self.batch


def label_of_mode(batch: int, mode: str) -> Label:
    mode = mode.upper()
    return Label(batch, _PIECEWISE_BY_MODE.get(mode), counts_requests=mode in ("DECODE", "TARGET_VERIFY"))


def label_of_annotation(name: str) -> Label | None:
    found = re.fullmatch(CAPTURE_ANNOTATION, name)
    return label_of_mode(int(found[1]), found[2]) if found else None


def label_of_file_name(name: str) -> Label | None:
    found = _BATCH_IN_FILE_NAME.search(name)
    return Label(int(found[1]), counts_requests=True) if found else None
