"""Trace ids. An id records its paths, so it outlives both the process and the cached tables."""

import contextlib
import hashlib
import json
import re
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path

_ID = re.compile(r"t[0-9a-f]{12}")


@dataclass(frozen=True)
class Identity:
    path: str
    capture: str | None
    content: str
    """A digest of the files under both, as they were."""

    @property
    def id(self) -> str:
        return "t" + hashlib.sha256(ascii((self.path, self.capture, self.content)).encode()).hexdigest()[:12]


def is_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


class Ids:
    def __init__(self, cache_folder: Path) -> None:
        self._folder = cache_folder / "ids"
        self._known: dict[str, Identity] = {}

    def remember(self, identity: Identity) -> None:
        self._known[identity.id] = identity
        if self._stored(identity.id):
            return
        with contextlib.suppress(OSError):  # the id then lasts as long as this process, and the load has warned
            self._folder.mkdir(parents=True, exist_ok=True)
            partial = self._folder / uuid.uuid4().hex
            try:
                partial.write_text(json.dumps(asdict(identity)), encoding="ascii")
                partial.replace(self._folder / identity.id)
            finally:
                partial.unlink(missing_ok=True)

    def recall(self, trace_id: str) -> Identity | None:
        return self._known.get(trace_id) or self._stored(trace_id)

    def _stored(self, trace_id: str) -> Identity | None:
        try:
            identity = Identity(**json.loads((self._folder / trace_id).read_text(encoding="ascii")))
        except (OSError, ValueError, TypeError):
            return None
        return identity if identity.id == trace_id else None
