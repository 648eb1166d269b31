"""One spelling for a kernel's name, whichever profiler wrote it."""

import re
from contextlib import suppress

_DESCRIPTOR_SUFFIX = re.compile(r"( \[clone \.kd\]| \(\.kd\)|\.kd)$")
# The demangler recurses on nested types, so a name without bounds could overflow its stack.
_LONGEST_MANGLED = 8192


def without_descriptor(raw: str) -> str:
    """Only some tools print the suffix of AMD's kernel descriptors."""
    return _DESCRIPTOR_SUFFIX.sub("", raw)


def kernel_name(raw: str) -> str:
    """Without a descriptor's suffix, and demangled where it is a valid C++ symbol."""
    name = without_descriptor(raw)
    if name.startswith("_Z") and len(name) <= _LONGEST_MANGLED and name.isascii() and name.isprintable():
        from pycxxfilt import itanium_demangle

        with suppress(ValueError):
            return itanium_demangle(name) or name
    return name
