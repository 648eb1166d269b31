"""Gzip, zip and Zstandard, told by their first bytes and unpacked a block at a time.

Each unpacker yields all that it can. It then raises `CutShort` if the data stopped early.
"""

import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from isal import igzip_lib

from tracelens_mcp.engine.errors import TraceLensError
from tracelens_mcp.engine.text import printable, shorten

_GZIP = b"\x1f\x8b"
_ZIP_MEMBER = b"PK\x03\x04"
_ZIP_EMPTY = b"PK\x05\x06"
_ZSTD = b"\x28\xb5\x2f\xfd"
_ZSTD_PARALLEL = b"\x50\x2a\x4d\x18"  # pzstd starts with a skippable frame
_ZSTD_STEP = 2048  # its output cannot be capped, and 4 bytes can stand for 128 KiB
_INPUT_BYTES = 2**18


class CutShort(Exception):
    """The container stops before its end marker."""


def unpack(file: BinaryIO, path: Path, block_bytes: int) -> Iterator[bytes]:
    magic = file.read(4)
    file.seek(0)
    if magic.startswith(_GZIP):
        return _gzip_blocks(file, path, block_bytes)
    if magic in (_ZIP_MEMBER, _ZIP_EMPTY):
        return _zip_blocks(file, path, block_bytes)
    if magic in (_ZSTD, _ZSTD_PARALLEL):
        return _zstd_blocks(file, path, block_bytes)
    return iter(partial(file.read, block_bytes), b"")


def _corrupt(path: Path, container: str, cause: object) -> TraceLensError:
    return TraceLensError(
        "corrupt_trace",
        f"{path.name} holds corrupt {container} data ({shorten(printable(str(cause)))}). Copy or record it again; "
        "if several ranks wrote to this path, give each its own.",
    )


def _gzip_blocks(file: BinaryIO, path: Path, block_bytes: int) -> Iterator[bytes]:
    data = file.read(_INPUT_BYTES)
    while data:
        member = igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP)
        while not member.eof:
            try:
                block = member.decompress(data, block_bytes)
            except igzip_lib.IsalError as error:  # type: ignore[misc]  # its stub does not make it an exception
                raise _corrupt(path, "gzip", error) from error
            yield block
            data = file.read(_INPUT_BYTES) if member.needs_input and not member.eof else b""
            if not (block or data or member.eof):
                raise CutShort
        data = _next_gzip_member(member.unused_data, file)


def _next_gzip_member(data: bytes, file: BinaryIO) -> bytes:
    """Skip padding, and have the whole header in hand: ISA-L misreads one that comes in pieces."""
    data = data.lstrip(b"\0")
    while len(data) < _INPUT_BYTES // 2 and (more := file.read(_INPUT_BYTES)):
        data = (data + more).lstrip(b"\0")
    return data


def _zstd_blocks(file: BinaryIO, path: Path, block_bytes: int) -> Iterator[bytes]:
    import zstandard

    context = zstandard.ZstdDecompressor()
    frame = context.decompressobj()
    pending = bytearray()
    data = b""
    while data := data or file.read(_ZSTD_STEP):
        if frame.eof:
            frame = context.decompressobj()
        try:
            pending += frame.decompress(data)
        except zstandard.ZstdError as error:
            raise _corrupt(path, "Zstandard", error) from error
        data = frame.unused_data if frame.eof else b""
        while len(pending) >= block_bytes:
            yield bytes(pending[:block_bytes])
            del pending[:block_bytes]
    yield bytes(pending)
    if not frame.eof:
        raise CutShort


def _zip_blocks(file: BinaryIO, path: Path, block_bytes: int) -> Iterator[bytes]:
    try:
        with zipfile.ZipFile(file) as archive, archive.open(_only_member(archive, path)) as member:
            if member.peek(2).startswith(_GZIP):  # type: ignore[attr-defined]
                yield from _gzip_blocks(member, path, block_bytes)  # type: ignore[arg-type]
            else:
                yield from iter(partial(member.read, block_bytes), b"")
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        raise _corrupt(path, "zip", error) from error


def _only_member(archive: zipfile.ZipFile, path: Path) -> zipfile.ZipInfo:
    """The archive's one file, or its one JSON file. What macOS adds to an archive does not count."""
    members = [
        member
        for member in archive.infolist()
        if not member.filename.endswith("/") and not PurePosixPath(member.filename).name.startswith(".")
    ]
    if not members:
        raise TraceLensError("empty_trace", f"{path.name} is a zip archive with no file in it. Pack the trace again.")
    members = [member for member in members if member.filename.lower().endswith((".json", ".json.gz"))] or members
    if len(members) > 1:
        raise TraceLensError(
            "unsupported_format",
            f"{path.name} is a zip archive of {len(members)} files. Unpack it and pass the folder.",
        )
    if members[0].compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or members[0].flag_bits & 1:
        raise TraceLensError(
            "unsupported_format",
            f"{path.name} is encrypted, or packed by a method other than deflate. Unpack it first.",
        )
    return members[0]
