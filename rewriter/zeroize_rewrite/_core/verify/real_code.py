"""The run of the real code that every rewrite makes, for the entry points of which something was only inferred.

It counts its work and never reads the clock, so the same input always gives the same output.
"""

import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import iced_x86
from iced_x86 import Mnemonic, Register
from zeroize_analysis.elf.image import Image
from zeroize_analysis.errors import BinaryError
from zeroize_analysis.x86_64 import usage
from zeroize_patches.x86_64.abi import Results

from zeroize_rewrite._core.emulate.calls import FIRST_BUDGET
from zeroize_rewrite._core.emulate.generate import generate
from zeroize_rewrite._core.emulate.machine import Library, Machine
from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._core.plan.analysed import AnalysedLibrary
from zeroize_rewrite._core.plan.entries import EntryPoint
from zeroize_rewrite._reports.model import RealCode

from .bodies import Bodies
from .breach import BreachError
from .entry_points import MOST_ARGUMENTS, WrappedEntry, libraries

# A hundred million is about a second. More code takes longer to rewrite, so more of it may run.
_LEAST_WORK, _WORK_PER_BYTE, _MOST_WORK = 60_000_000, 30, 600_000_000
_HAND_WRITTEN_SHARE = 4  # times that, since such code keeps to no compiler's habits
_CONSTRUCTOR_BUDGET = 20_000_000
_PROLOGUE = 64  # bytes
_FRAME_REGISTERS = (Register.RSP, Register.RBP)


@dataclass(frozen=True)
class Comparison:
    counts: RealCode
    differences: Mapping[int, str] = field(default_factory=dict)  # by entry point


def compare_real_code(
    library: AnalysedLibrary, entries: Sequence[EntryPoint], hardened: Image, manifest: Manifest, first: Collection[int]
) -> Comparison:
    """`first` are entry points that run whatever the budget."""
    inferred = [entry for entry in entries if _is_inferred(library, entry)]
    inferred.sort(key=lambda entry: (entry.address not in first, _rank(library, entry)))
    if not inferred:
        return Comparison(RealCode())
    try:
        stock, hardened_library = _load(*libraries(library.image, hardened, manifest))
        bodies = Bodies(stock, hardened_library, manifest)
    except BinaryError as error:
        return Comparison(RealCode(inferred=len(inferred), not_run=str(error)))
    code_size = sum(end - start for start, end in library.image.code_ranges)
    budget, before = min(_LEAST_WORK + _WORK_PER_BYTE * code_size, _MOST_WORK), bodies.work
    tried, returned, differences = 0, 0, {}
    for entry in inferred:
        share = _HAND_WRITTEN_SHARE if _looks_hand_written(library, entry.address) else 1
        if bodies.work - before >= share * budget and entry.address not in first:
            break
        tried += 1
        try:
            returned += _returns_alike(library, bodies, entry)
        except BreachError as breach:
            differences[entry.address] = str(breach)
    return Comparison(RealCode(inferred=len(inferred), tried=tried, returned=returned), differences)


def _load(stock: Library, hardened: Library) -> tuple[Machine, Library]:
    """A constructor that is cut off would stop at another place in each file, so neither runs it."""
    machine = Machine(replace(stock, constructor_budget=_CONSTRUCTOR_BUDGET))
    if not machine.timeouts:
        return machine, hardened
    if not machine.constructed:
        raise BinaryError("its first constructor runs too long")
    most = machine.constructed
    return Machine(replace(stock, most_constructors=most)), replace(hardened, most_constructors=most)


def _is_inferred(library: AnalysedLibrary, entry: EntryPoint) -> bool:
    if entry.spec is None:
        return entry.grade == "untouched" and not library.program.functions[entry.address].returns
    prototype = library.prototype(entry.address)
    return prototype is None or prototype.stack_bytes is None or not prototype.exact


def _rank(library: AnalysedLibrary, entry: EntryPoint) -> tuple[bool, bool, bool, int]:
    """Hand-written code first, then what takes stack arguments. The rest are a sample from all over the file."""
    is_counted = entry.spec is not None and not entry.spec.is_frameless
    copies = entry.spec is not None and entry.spec.copied > 0
    shuffled = zlib.crc32(entry.address.to_bytes(8, "little"))
    return not _looks_hand_written(library, entry.address), not copies, not is_counted, shuffled


def _looks_hand_written(library: AnalysedLibrary, address: int) -> bool:
    """By its bytes, so that a fault of the analysis cannot hide it here too."""
    frame = library.frames.at(address)
    if frame is None or any(_keeps_rsp(each) for each in _prologue(library.image, address)):
        return True
    callees = (callee for call in library.program.functions[address].calls for callee in call.functions)
    return any(library.program.functions[callee].foreign_convention for callee in callees)


def _prologue(image: Image, address: int) -> Iterator[iced_x86.Instruction]:
    """Up to the first instruction that moves rsp."""
    for each in iced_x86.Decoder(64, image.rest(address, _PROLOGUE), ip=address):
        if each.is_stack_instruction or each.op0_register == Register.RSP:
            return
        yield each


def _keeps_rsp(instruction: iced_x86.Instruction) -> bool:
    source = instruction.memory_base if instruction.mnemonic == Mnemonic.LEA else instruction.op1_register
    return source == Register.RSP and instruction.op0_register not in _FRAME_REGISTERS


def _returns_alike(library: AnalysedLibrary, bodies: Bodies, entry: EntryPoint) -> bool:
    """False if no call to it came to its return."""
    if entry.spec is None:
        calls = generate(bodies.stock, entry.address, MOST_ARGUMENTS, (), (), FIRST_BUDGET)
        if isinstance(calls, list):
            raise BreachError(f"{entry.names[0]}: it returns when called with {calls[0]}")
        return False
    prototype, spec = library.prototype(entry.address), entry.spec
    wrapped = WrappedEntry(
        name=entry.names[0],
        kind="export",
        entry=spec,
        results=_compared_results(library, entry.address, spec.clearing.results),
        parameters=prototype.parameters if prototype else (),
        given=(),
        setup=(),
        budget=FIRST_BUDGET,
        has_inferred_results=entry.results_from == "inference" and prototype is None,
    )
    return bodies.check(wrapped).calls > 0


def _compared_results(library: AnalysedLibrary, address: int, kept: Results) -> Results:
    """A register that no caller computes with holds a callee's leftovers, which the callee's trampoline may clear."""
    if not library.part or library.part.xrefs.is_taken(address):
        return kept
    needed = usage.names_of(library.part.expected[address].needed)
    rdx, xmm0, xmm1 = (getattr(kept, name) if name in needed else 0 for name in ("rdx", "xmm0", "xmm1"))
    return replace(kept, rdx=rdx, xmm0=xmm0, xmm1=xmm1)
