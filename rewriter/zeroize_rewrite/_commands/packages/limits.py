"""How much a package may unpack to."""

from zeroize_rewrite._errors import InputError

DEFAULT_MAX_GIB = 8
MOST_MEMBERS = 1_000_000
MOST_FOLDERS_DEEP = 256
MOST_ARCHIVES_DEEP = 4
MOST_PACKINGS_DEEP = 8  # in a file that is only examined, where a .deb or a compressed cpio archive counts twice


class UnsafeArchiveError(InputError):
    """This error ends the command even if the archive is only one member of a package."""


class Quota:
    """A package shares one quota with its layers and inner archives. Each member is counted before it is read."""

    def __init__(self, max_gib: float) -> None:
        self.max_gib = max_gib
        self._bytes = self._members = 0

    def spend(self, size: int, members: int = 1) -> None:
        self.check(size, members)
        self._bytes += size
        self._members += members

    def check(self, size: int, members: int) -> None:
        """What is refused is not counted, so the rest of the quota stays for other files."""
        if self._bytes + size > self.max_gib * (1 << 30):
            raise UnsafeArchiveError(
                f"it unpacks to more than the limit of {self.max_gib:g} GiB; raise that with --max-gib"
            )
        if self._members + members > MOST_MEMBERS:
            raise UnsafeArchiveError(
                f"it has more than the limit of {MOST_MEMBERS:,} members; unpack it, and give the folder"
            )
