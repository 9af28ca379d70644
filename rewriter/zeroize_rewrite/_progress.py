"""How long work tells the user where it is."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    begin: Callable[[str], None] = lambda message: None  # a stage starts
    advance: Callable[[int, int], None] = lambda done, total: None  # within that stage


SILENT = Progress()
