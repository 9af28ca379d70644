"""Lists the code that nothing is seen to call, export or point to, for the report's notes."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from zeroize_analysis.elf.image import Image
from zeroize_analysis.facts import Function, Program
from zeroize_analysis.x86_64.scan import data_areas, scan_address_loads

from .discovery import FunctionDiscovery
from .graph import graph_of

UNUSED = "functions that nothing is seen to call, export or point to are taken never to run"
UNREACHED = "places in the code that no path is seen to reach are taken to be data, or never to run"
NOT_FUNCTIONS = "addresses in the code that get out, but do not behave as functions, are taken to be data or labels"


def find_unexplained(
    discovery: FunctionDiscovery, functions: Mapping[int, Function], entered: Collection[int], leaked: Collection[int]
) -> dict[int, str]:
    """`entered` are the functions that are exported or pointed to, and `leaked` all the addresses that get out."""
    image, summaries = discovery.image, discovery.functions
    roots = {*entered, *discovery.run_by_loader} & functions.keys()
    live = graph_of(roots, lambda address: functions[address].callees)
    # A function is also in use if another runs into it, or reaches it by a short jump.
    running = set[int]().union(*(summaries[address].instructions for address in live))
    found = dict.fromkeys(_unreached(discovery), UNREACHED)
    for address in leaked:
        is_settled = address in functions or address in discovery.labels or address in discovery.uses.pinned
        if image.is_code(address) and not is_settled and not discovery.targets.is_function(address):
            found[address] = NOT_FUNCTIONS
    found |= dict.fromkeys(functions.keys() - running, UNUSED)
    return dict(sorted(found.items()))


def _unreached(discovery: FunctionDiscovery) -> Iterator[int]:
    """Where bytes begin that no walk came to: after the end of a path, or at the start of an FDE."""
    targets, data = discovery.targets, discovery.uses.pinned.keys() | discovery.uses.switch_tables
    ends = {end for summary in discovery.functions.values() for end in summary.ends}
    for end in (ends | targets.parts) - discovery.instructions:
        address = targets.single_decoder.past_padding(end, discovery.instructions)
        if address in discovery.instructions or address in data or not targets.image.is_code(address):
            continue
        if not targets.is_filler(address):
            yield address


def describe_unexplained(unexplained: Mapping[int, str], names: Mapping[int, str]) -> Iterator[str]:
    for kind in (UNUSED, NOT_FUNCTIONS, UNREACHED):
        places = [f"{names.get(at, '')} {at:#x}".strip() for at, reason in unexplained.items() if reason == kind]
        if places:
            yield f"{kind} ({len(places)}): {', '.join(places)}"


def held_as_offsets(image: Image, program: Program) -> list[int]:
    """The unused functions to which a word of data may be the distance, for arithmetic that was not recognised.

    It may count from the start of the file, from itself, or from the nearest address before it that the code takes.
    """
    unused = (at for at, reason in program.unexplained.items() if reason == UNUSED)
    wanted = [at for at in unused if not program.functions[at].is_constant]
    if not wanted:
        return []
    taken, found = np.array(sorted({image.start, *scan_address_loads(image).values()})), set[int]()
    for address, size in data_areas(image):
        start = address + -address % 4
        words = np.frombuffer(image.rest(start, max(address + size - start, 0) // 4 * 4), "<i4").astype(np.int64)
        cells = start + 4 * np.arange(len(words))
        for bases in (image.start, cells, taken[np.searchsorted(taken, cells, "right") - 1]):
            found.update(np.intersect1d(words + bases, wanted).tolist())
    return sorted(found)
