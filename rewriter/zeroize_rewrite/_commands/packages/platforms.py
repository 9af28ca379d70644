"""Which members are programs or libraries, and which of those are for x86-64 Linux."""

import re
import struct
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from zeroize_rewrite._system.linking import LinkedFile
from zeroize_rewrite._system.search_path import ELF_MAGIC

HEAD_BYTES = 20
_CLASS, _BYTE_ORDER, _SYSTEM, _TYPE = 4, 5, 7, 16  # offsets in the ELF header; the machine follows the type
_LOADABLE_TYPES, _LINUX_SYSTEMS, _X86_64 = (2, 3), (0, 3), 62
_PROCESSORS = {3: "32-bit x86", 21: "POWER", 22: "IBM Z", 40: "32-bit Arm", 183: "64-bit Arm", 243: "RISC-V"}
_MACH_O = (b"\xcf\xfa\xed\xfe", b"\xce\xfa\xed\xfe", b"\xca\xfe\xba\xbe")  # the last also starts a Java class
_MODULES = (".so", ".dylib", ".jnilib", ".node", ".dll", ".pyd")
_NOTES_OF_OTHER_SYSTEMS = ("Android", "FreeBSD", "NetBSD", "OpenBSD", "DragonFly")
# glibc's is libc.so.6, and musl's has no number. Only Android has these libraries without one.
_ANOTHER_C_LIBRARY = re.compile(r"libc\.so\.(?!6$)[\d.]+|lib(m|dl|log|android)\.so")


def is_elf_code(head: bytes) -> bool:
    """Not an object file, a kernel module or a core file."""
    return head.startswith(ELF_MAGIC) and len(head) == HEAD_BYTES and _type_and_machine(head)[0] in _LOADABLE_TYPES


def platform_by_header(name: str, head: bytes) -> str | None:
    """Completes "it is built for ...". None for x86-64 Linux, and for what is no code."""
    if not is_elf_code(head):
        if name.lower().endswith(_MODULES) and head.startswith((b"MZ", *_MACH_O)):
            return "Windows" if head.startswith(b"MZ") else "macOS or iOS"
        return None
    machine = _type_and_machine(head)[1]
    if machine != _X86_64 or head[_CLASS : _BYTE_ORDER + 1] != b"\2\1":
        return _PROCESSORS.get(machine, "another processor")
    return None if head[_SYSTEM] in _LINUX_SYSTEMS else "another system"


def platform_by_linking(file: LinkedFile) -> str | None:
    """Android and the BSDs mostly leave the header as Linux has it."""
    if owner := next((name for name in _note_owners(file.path) if name in _NOTES_OF_OTHER_SYSTEMS), None):
        return owner
    return "another system" if any(map(_ANOTHER_C_LIBRARY.fullmatch, file.needed)) else None


def _type_and_machine(head: bytes) -> tuple[int, int]:
    return struct.unpack_from(">HH" if head[_BYTE_ORDER] == 2 else "<HH", head, _TYPE)


def _note_owners(path: Path) -> list[str]:
    with path.open("rb") as file:
        try:
            segments = ELFFile(file).iter_segments("PT_NOTE")
            return [note["n_name"] for segment in segments for note in segment.iter_notes()]  # type: ignore[attr-defined]
        except (ELFError, ValueError, OverflowError):
            return []  # the rewrite says what is wrong with it
