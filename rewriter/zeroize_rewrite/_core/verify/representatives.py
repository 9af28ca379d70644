"""Chooses the few trampolines and stubs to emulate. Each other one has the same instructions as one of these."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

from zeroize_analysis.elf.image import Image
from zeroize_patches.specs import Trampoline
from zeroize_patches.x86_64.wiping.trampolines import wipe_length

from zeroize_rewrite._core.manifest import Manifest

from .call_paths import CallPath
from .proof.code import AddedCode
from .proof.shapes import ShapeReader


class Representatives:
    def __init__(self, hardened: Image, manifest: Manifest) -> None:
        reader = ShapeReader(AddedCode(hardened, manifest.code, manifest), manifest)
        numbers: dict[Hashable, int] = {}
        self._shapes: dict[int, int] = {}
        for instance in reader.everything(wipe_length):
            self._shapes[instance.start] = numbers.setdefault(instance.shape, len(numbers))

    def entries(self, entries: Iterable[tuple[int, Trampoline]]) -> set[int]:
        """Of each shape the shortest, the longest, and the one whose wipe has the least to spare."""
        groups = defaultdict[Hashable, list[tuple[int, Trampoline]]](list)
        for start, entry in entries:
            claims = entry.strategy, entry.copied, entry.clearing, entry.inside_call, entry.frees_r10, entry.isolated
            groups[self._shapes[start], claims].append((start, entry))
        chosen = set()
        for group in groups.values():
            by_reserve = sorted(group, key=lambda pair: pair[1].reserve)
            tightest = min(group, key=lambda pair: wipe_length(pair[1]) - pair[1].reserve)
            chosen |= {by_reserve[0][0], by_reserve[-1][0], tightest[0]}
        return chosen

    def call_paths(self, paths: Iterable[CallPath]) -> list[CallPath]:
        """Of each shape, and each path through it, those that mark least and most. A detour stands for itself."""
        groups, seen = defaultdict[Hashable, list[CallPath]](list), Counter[int]()
        for path in paths:
            seen[path.start] += 1
            shape = self._shapes[path.start] if path.site is None else ("detour", path.start)
            groups[shape, path.shape, seen[path.start]].append(path)
        chosen = []
        for group in groups.values():
            least, *rest = sorted(group, key=lambda path: path.mark.reserve if path.mark else 0)
            chosen += [least, *rest[-1:]]
        return chosen
