"""Pictures that a tool shows live in the cache, named by their content."""

import hashlib

from tracelens_mcp.engine.cache_files import PICTURES
from tracelens_mcp.engine.errors import Notice
from tracelens_mcp.engine.folders import cache_folder


def save_picture(kind: str, png: bytes, warnings: list[Notice]) -> str | None:
    """The file's path; None, with a warning added, if the cache cannot be written."""
    path = PICTURES.path(cache_folder(), f"{kind}-{hashlib.sha256(png).hexdigest()[:16]}.png")
    try:
        PICTURES.write(cache_folder(), path.name, png)
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror}. Set TRACELENS_CACHE_DIR to a folder that can be written."
        warnings.append(Notice("picture_not_saved", message))
        return None
    return str(path)
