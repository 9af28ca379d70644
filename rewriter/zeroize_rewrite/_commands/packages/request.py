"""What the user can ask for a package, beside the options of a rewrite."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from zeroize_rewrite._core.options import Options
from zeroize_rewrite._errors import InputError

from .limits import DEFAULT_MAX_GIB


@dataclass(frozen=True, kw_only=True)
class PackageRequest:
    packages: Sequence[Path | str]
    output: Path | str | None = None
    options: Options = field(default_factory=Options)
    root: Path | str | None = None
    adds: Sequence[str] = ()
    drops: Sequence[str] = ()
    in_place: bool = False
    drops_signatures: bool = False
    wipes_heap: bool = True  # in an image
    max_gib: float = DEFAULT_MAX_GIB
    dry_run: bool = False
    uses_cache: bool = True

    def __post_init__(self) -> None:
        if isinstance(self.adds, str) or isinstance(self.drops, str):
            raise InputError("add and drop take a list, not a single value")
        if "" in (*self.packages, self.output, self.root, *self.adds, *self.drops):
            raise InputError("a file's or folder's name is empty")
        if self.in_place and self.output is not None:
            raise InputError("--in-place writes where the input is; leave out -o")
        if not self.max_gib > 0:
            raise InputError(f"--max-gib cannot be {self.max_gib}; give a number above 0")
