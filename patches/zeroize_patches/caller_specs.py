"""The calls to a library that were examined, and the parts of a result that each is seen not to read."""

from enum import IntFlag, auto
from typing import NamedTuple

MOST_KNOWN_FILES = 256  # runtime/known_callers has the same figure
MOST_HOPS = 8  # from a return site to that of the function around it


class ResultPart(IntFlag):
    RAX = auto()
    RDX = auto()
    XMM0_LOW = auto()
    XMM0_HIGH = auto()
    XMM0_WIDE = auto()  # above 16 bytes
    XMM1 = auto()
    X87 = auto()


class KnownFile(NamedTuple):
    """A file has one more row for each other file on whose code some of its sites depend."""

    checksum: int
    constant_size: int  # zero if the checksum is that of its build ID
    start: int
    dso_handle: int  # from its start
    is_program: bool
    same_as: int  # the file's first row
    support: int  # a row whose file must be loaded too


class KnownSite(NamedTuple):
    row: int
    offset: int  # of the return address, from the file's start
    unread: ResultPart
    passed_on: ResultPart = ResultPart(0)  # the next return address on the stack decides
    is_from_rbp: bool = False  # whether the next two count from rbp, or from rsp
    return_address: int = 0
    saved_rbp: int | None = None


class KnownCallers(NamedTuple):
    files: tuple[KnownFile, ...]
    sites: tuple[KnownSite, ...]
