"""Whether what was hardened in place is still as it was left, and whether a process has loaded it."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from zeroize_rewrite._commands.app.running import process_code
from zeroize_rewrite._progress import SILENT

from .in_place import InPlace
from .limits import DEFAULT_MAX_GIB, Quota
from .survey import Surveyor
from .tree import Tree
from .workspace import Workspace


@dataclass(frozen=True)
class InPlaceStatus:
    files: int
    gaps: int  # that the run reported
    is_interrupted: bool
    stale: list[str]  # mended by hardening in place again
    unprotected: list[str]  # mended by starting the process again
    loaded: int


def in_place_status(place: InPlace, pid: int | None) -> InPlaceStatus:
    journal = place.journal
    hardened = [each for each in journal.replacements if not each.is_list]
    if journal.state != "done" or not journal.replacements:
        return InPlaceStatus(len(hardened), 0, True, [], [], 0)
    stale = []
    for each in hardened:
        ours = place.still_ours(each)
        for name in (name for name in each.names if name not in ours):
            is_there = os.path.lexists(place.folder / name)
            stale.append(f"{name} {'has changed since it was hardened' if is_there else 'is gone'}")
        # The originals are private to the user who hardened them.
        if ours and os.access(place.original(each).parents[1], os.X_OK) and place.is_original_damaged(each):
            stale.append(f"the original of {ours[0]} is missing or damaged, so install that file again")
    names = {name for each in hardened for name in each.names}
    stale += _newcomers(place, names)
    if pid is None:
        return InPlaceStatus(len(hardened), journal.gaps, False, stale, [], 0)
    mapped = [code for code in process_code(pid) if code.path in {place.folder / name for name in names}]
    unprotected = [f"it has loaded an earlier {code.path}" for code in mapped if code.is_replaced]
    if not mapped:
        unprotected.append("it has loaded none of the hardened files")
    return InPlaceStatus(len(hardened), journal.gaps, False, stale, unprotected, len(mapped))


def _newcomers(place: InPlace, known: set[str]) -> Iterator[str]:
    """An update can bring a library under a new name."""
    if place.journal.seen is None:
        return
    with tempfile.TemporaryDirectory(prefix="zeroize-") as folder:
        workspace = Workspace(Path(folder), Quota(DEFAULT_MAX_GIB))
        tree = Tree(place.folder, "")
        for survey in Surveyor((), (), SILENT).survey(tree, workspace).with_inner():
            for finding in (each for each in survey.findings if each.outcome == "hardened"):
                paths = [survey.prefix + name for name in finding.file.names]
                is_seen = any(place.journal.seen.get(path) == finding.sha256 for path in paths)
                if not is_seen and paths[0].partition("!/")[0] not in known:
                    yield f"{paths[0]} has {finding.reason}, and is not hardened"
