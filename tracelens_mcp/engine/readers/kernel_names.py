"""One spelling for a kernel's name, whichever profiler wrote it."""

import re
from contextlib import suppress

_DESCRIPTOR_SUFFIX = re.compile(r"(\.kd| \[clone \.kd\])$")
# The demangler recurses on nested types, so a name without bounds could overflow its stack.
_LONGEST_MANGLED = 8192


def kernel_name(raw: str) -> str:
    """Without the suffix of AMD's kernel descriptors, and demangled where it is a valid C++ symbol."""
    name = _DESCRIPTOR_SUFFIX.sub("", raw)
    if name.startswith("_Z") and len(name) <= _LONGEST_MANGLED and name.isascii() and name.isprintable():
        from pycxxfilt import itanium_demangle

        with suppress(ValueError):
            return itanium_demangle(name) or name
    return name
