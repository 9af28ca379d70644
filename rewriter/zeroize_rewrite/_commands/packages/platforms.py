"""Which members are programs or libraries, and which of those are for x86-64 Linux."""

import re

from zeroize_analysis.elf.structures import identify

from zeroize_rewrite._system.linking import LinkedFile

_LINUX_ABIS = (0, 3)
_PROCESSORS = {3: "32-bit x86", 21: "POWER", 22: "IBM Z", 40: "32-bit Arm", 183: "64-bit Arm", 243: "RISC-V"}
_MACH_O = (b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe", b"\xca\xfe\xba\xbe")  # the last also starts a Java class
_MODULES = (".so", ".dylib", ".jnilib", ".node", ".dll", ".pyd")
_NOTES_OF_OTHER_SYSTEMS = ("Android", "FreeBSD", "NetBSD", "OpenBSD", "DragonFly")
# glibc's is libc.so.6, and musl's has no number. Only Android has these libraries without one.
_ANOTHER_C_LIBRARY = re.compile(r"libc\.so\.(?!6$)[\d.]+|lib(m|dl|log|android)\.so")


def is_elf_code(head: bytes) -> bool:
    identity = identify(head)
    return identity is not None and identity.is_program_or_library


def platform_by_header(name: str, head: bytes) -> str | None:
    """Completes "it is built for ...". Returns None for x86-64 Linux, and for a file that is not code."""
    identity = identify(head)
    if identity is None or not identity.is_program_or_library:
        if name.lower().endswith(_MODULES) and head.startswith((b"MZ", *_MACH_O)):
            return "Windows" if head.startswith(b"MZ") else "macOS or iOS"
        return None
    if not identity.is_x86_64:
        return _PROCESSORS.get(identity.machine, "another processor")
    return None if identity.os_abi in _LINUX_ABIS else "another system"


def platform_by_linking(file: LinkedFile) -> str | None:
    """Android and the BSDs mostly leave the header as Linux has it."""
    if owner := next((name for name in _NOTES_OF_OTHER_SYSTEMS if name in file.note_owners), None):
        return owner
    return "another system" if any(map(_ANOTHER_C_LIBRARY.fullmatch, file.needed)) else None
