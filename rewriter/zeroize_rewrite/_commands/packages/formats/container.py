"""What every format offers."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path

from zeroize_rewrite._commands.packages.tree import Changes, Tree


class Container(ABC):
    def __init__(self, tree: Tree, signatures: Sequence[str] = ()) -> None:
        self.tree = tree
        self.signatures = signatures  # any change would break them, so `write` leaves them out
        self.renewed: list[str] = []  # by `write`: lists of checksums that lie outside the tree

    def broken_signatures(self, changes: Collection[str]) -> list[str]:
        """The signatures that `write` leaves out, if the files with these names change."""
        return list(self.signatures) if changes else []

    @abstractmethod
    def write(self, changes: Changes, target: Path) -> None:
        """Writes the container with these changes, at a path that is free."""
