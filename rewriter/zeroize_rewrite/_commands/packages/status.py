"""Whether what was hardened in place is still as it was left, and whether a process has loaded it."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from zeroize_rewrite._batch.status import Status, children_of, process_code
from zeroize_rewrite._progress import SILENT

from .in_place import InPlace
from .limits import DEFAULT_MAX_GIB, Quota
from .survey import Finding, Surveyor
from .tree import Tree
from .workspace import Workspace


def in_place_status(place: InPlace, pid: int | None) -> Status:
    journal = place.journal
    hardened = [each for each in journal.replacements if not each.is_list]
    if journal.state != "done" or not journal.replacements:
        return Status(files=len(hardened), is_interrupted=True)
    stale = []
    for each in hardened:
        ours = place.names_still_hardened(each)
        for name in (name for name in each.names if name not in ours):
            is_there = os.path.lexists(place.folder / name)
            stale.append(f"{name} {'has changed since it was hardened' if is_there else 'is gone'}")
        # The originals are private to the user who hardened them.
        if ours and os.access(place.original(each).parents[1], os.X_OK) and place.is_original_damaged(each):
            stale.append(f"the original of {ours[0]} is missing or damaged, so install that file again")
    names = {name for each in hardened for name in each.names}
    stale += _new_crypto(place, names)
    if pid is None:
        return Status(files=len(hardened), gaps=journal.gaps, stale=stale)
    paths, children = {place.folder / name for name in names}, children_of(pid)
    mapped = [code for code in process_code(pid) if code.path in paths]
    unprotected = [
        f"{subject} has loaded an earlier {code.path}"
        for subject, its_code in {"it": mapped, **children.code}.items()
        for code in its_code
        if code.is_replaced and code.path in paths
    ]
    unprotected += children.unread
    if not mapped:
        unprotected.append("it has loaded none of the hardened files")
    return Status(files=len(hardened), gaps=journal.gaps, stale=stale, unprotected=unprotected, loaded=len(mapped))


def _new_crypto(place: InPlace, known: set[str]) -> Iterator[str]:
    """An update can bring a library under a new name."""
    if place.journal.seen is None:
        return
    with tempfile.TemporaryDirectory(prefix="zeroize-") as folder:
        workspace = Workspace(Path(folder), Quota(DEFAULT_MAX_GIB))
        tree = Tree(place.folder, "")
        for survey in Surveyor((), (), SILENT).survey(tree, workspace).with_inner():
            for finding in (each for each in survey.findings if each.outcome == "hardened" or _is_packed_gap(each)):
                paths = [survey.prefix + name for name in finding.file.names]
                is_seen = any(place.journal.seen.get(path) == finding.sha256 for path in paths)
                if not is_seen and paths[0].partition("!/")[0] not in known:
                    what = f"has {finding.reason}" if finding.reason else "may hold crypto"
                    yield f"{paths[0]} {what}, and is not hardened"


def _is_packed_gap(finding: Finding) -> bool:
    return finding.is_packed and finding.outcome == "refused"
