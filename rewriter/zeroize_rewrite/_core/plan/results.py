"""Decides which result registers an entry point keeps, and which of those it keeps only for lack of knowledge."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from zeroize_analysis.facts import CallSite, Function, Problem
from zeroize_analysis.program.graph import callees_first
from zeroize_analysis.program.liveness import Expected
from zeroize_analysis.program.results import WHOLE_XMM1, ResultAnalysis
from zeroize_analysis.x86_64 import usage
from zeroize_analysis.x86_64.decode import IN_RAX, IN_RDX, IN_X87, IN_XMM0, IN_XMM1, IN_XMM6_TO_15
from zeroize_patches.specs import ALL_PARTS, Additions, Clearing, Hooks
from zeroize_patches.x86_64.abi import ANYTHING, BY_THE_PSABI, Results

from zeroize_rewrite._core.knowledge.prototype import Prototype, widest

from .analysed import AnalysedLibrary
from .loading import LOAD, can_hook, can_import, hooked

_XMM = 16
_BITS = {"rax": IN_RAX, "rdx": IN_RDX, "xmm0": IN_XMM0, "xmm1": IN_XMM1}
_EIGHTBYTE = 8
# Hand-written code leaves a value unread now and then. With more, the headers are those of another build.
_MOST_CONTRADICTED = 0.1


class ResultDecision(NamedTuple):
    clearing: Clearing
    kept: list[str]
    source: str


class ResultPlanner:
    """Joins what is declared of a result with what the code shows."""

    def __init__(self, library: AnalysedLibrary) -> None:
        self._library, self._code = library, ResultAnalysis(library.image, library.program)

    def decide(self, address: int, uses_x87: bool) -> ResultDecision:
        library = self._library
        function, prototype = library.program.functions[address], library.prototype(address)
        # Inside a file the psABI binds nobody.
        if library.part or (prototype and prototype.gives_results):
            return decide_results(function, uses_x87, prototype)
        inferred = decide_results(function, uses_x87, self._by_the_psabi(address, uses_x87))
        declared = library.knowledge.installed_prototype(library.names(address)) if inferred.kept else None
        if declared is None or not self._headers_fit:
            return inferred
        if self._contradicts(address, declared.results):
            return inferred
        return self._as_declared(address, inferred, declared)

    def obstacle(self, address: int) -> Problem | None:
        """Why a trampoline would clear a part of its result."""
        prototype = self._library.prototype(address)
        is_open = prototype is None or (not prototype.exact and prototype.results.xmm0 == ANYTHING.xmm0)
        computed = self._library.program.functions[address].register_effects.computed
        if not (is_open and computed & IN_XMM1 and self._is_from_clang):
            return None
        is_declared_wide = prototype is not None and prototype.results != ANYTHING
        if self._code.may_return_in_pieces(address, is_declared_wide):
            return Problem("it keeps to another calling convention: it returns a vector in pieces", address)
        return None

    def _by_the_psabi(self, address: int, uses_x87: bool) -> Prototype:
        effects, most = self._library.program.functions[address].register_effects, BY_THE_PSABI
        if uses_x87 and effects.computed & IN_X87 and (count := self._code.x87_results(address)) is not None:
            most = replace(most, x87=count)
        if effects.computed & IN_XMM1 and self._is_from_clang and self._may_fill_xmm1(address):
            most = replace(most, xmm1=ANYTHING.xmm1)
        return Prototype(most, None, False, "inference", exact=False)

    def _may_fill_xmm1(self, address: int) -> bool:
        """Without AVX, Clang returns a vector of 32 bytes in xmm0 and xmm1. A jump passes that on."""
        functions = self._library.program.functions

        def jumps(at: int) -> list[CallSite]:
            return [call for call in functions[at].calls if call.is_tail]

        chain = callees_first([address], lambda at: (callee for call in jumps(at) for callee in call.functions))
        return any(
            self._code.unread(at) & WHOLE_XMM1 or (any(call.is_open for call in jumps(at)) and self._pointer_fills_xmm1)
            for at in chain
        )

    @cached_property
    def _pointer_fills_xmm1(self) -> bool:
        return any(self._code.unread(at) & WHOLE_XMM1 for at in sorted(self._library.program.escaping))

    def _as_declared(self, address: int, inferred: ResultDecision, declared: Prototype) -> ResultDecision:
        """Nobody has vouched for an installed header, so a register is cleared only if the code agrees."""
        possible, said = inferred.clearing.results, _in_eightbytes(declared.results)
        # Compilers often leave a value unread in rdx, which can hold only the second half of a result.
        doubted = set(usage.names_of(self._code.unread(address) & usage.bits("rax", "xmm0") & ~_bits_of(said)))
        widths = {name: getattr(possible if name in doubted else said, name) for name in _BITS}
        settled = {*_BITS, "st0", "st1"} - doubted - {name for name in _BITS if widths[name] and not declared.exact}
        kept = [name for name in inferred.kept if name not in settled]
        return ResultDecision(
            replace(inferred.clearing, results=Results(**widths, x87=said.x87)), kept, declared.source
        )

    def _contradicts(self, address: int, said: Results) -> bool:
        """Whether the code is seen to return a value where the declaration has none."""
        has_more_x87 = (self._code.x87_results(address) or 0) > said.x87
        return has_more_x87 or bool(self._code.always_unread(address) & ~_bits_of(said))

    @cached_property
    def _headers_fit(self) -> bool:
        library = self._library
        found = {address: library.knowledge.installed_prototype(names) for address, names in library.exports.items()}
        declared = {at: each.results for at, each in found.items() if each and at in library.program.functions}
        contradicted = [at for at, said in declared.items() if self._contradicts(at, said)]
        if len(contradicted) <= _MOST_CONTRADICTED * len(declared):
            return True
        name = library.names(contradicted[0])[0]
        library.knowledge.notes.append(f"the installed headers were not used, since {name} returns more than they say")
        return False

    @cached_property
    def _is_from_clang(self) -> bool:
        image = self._library.image
        return any(b"clang" in image.section_bytes(each) for each in filter(None, [image.section(".comment")]))


def _bits_of(results: Results) -> int:
    return usage.bits(*(name for name in _BITS if getattr(results, name)))


def _in_eightbytes(results: Results) -> Results:
    """A macro of the build may have made an `int` a `long`, or a `float` a `double`."""
    whole = {name: _EIGHTBYTE for name in _BITS if getattr(results, name)}
    return widest(replace(results, signed=False), Results(**whole, signed=False))


def decide_results(function: Function, uses_x87: bool, prototype: Prototype | None) -> ResultDecision:
    effects = function.register_effects
    microsoft = {"rsi", "rdi"} <= function.preserved and function.saves_xmm6_to_15
    if microsoft and prototype and prototype.if_microsoft is not None:
        is_exact = prototype.exact and prototype.if_microsoft == prototype.results
        prototype = replace(prototype, results=prototype.if_microsoft, exact=is_exact)
    elif prototype and prototype.parameters:  # a header or DWARF, which otherwise give only psABI functions
        microsoft = False
    kept = ["xmm6-xmm15"] if microsoft and effects.computed & IN_XMM6_TO_15 else []
    if prototype and prototype.exact:
        results = prototype.results
        return ResultDecision(Clearing(results, uses_x87, microsoft), kept, prototype.source)

    # A register holds no result if, on every path, the last to write it was an import that returns none there.
    most = prototype.results if prototype else ANYTHING
    may_hold = effects.unchanged | effects.computed
    widths = {name: getattr(most, name) if may_hold & bit else 0 for name, bit in _BITS.items()}
    x87 = most.x87 if uses_x87 and effects.computed & IN_X87 else 0
    unsettled = [name for name, bit in _BITS.items() if widths[name] and (effects.computed | effects.leftover) & bit]
    results = Results(**widths, x87=x87, signed=most.signed)
    return ResultDecision(Clearing(results, uses_x87, microsoft), unsettled + ["st0", "st1"][:x87] + kept, "inference")


def with_known_callers(additions: Additions, library: AnalysedLibrary, keeps_any: bool) -> Additions:
    """The copy must be able to look for those callers as it loads."""
    image, callers = library.image, library.known_callers
    keeps_any |= bool(library.options.returns)  # rax, after a void function
    is_wanted = callers and keeps_any and not library.part and set(ALL_PARTS) <= set(library.options.clear)
    if not is_wanted or not can_import(image) or not can_hook(image, LOAD):
        return additions
    return replace(additions, known_callers=callers, hooks=additions.hooks or Hooks(hooked(image, LOAD), 0))


def fit_to_callers(decision: ResultDecision, expected: Expected, changed: int, by_pointer: Results) -> ResultDecision:
    """What the direct callers are seen to use is kept, and nothing that neither they nor the others may use."""
    results, kept, widths = decision.clearing.results, set(decision.kept), {}
    for name in _BITS:
        bit, width = usage.BITS[name], getattr(results, name)
        whole = _XMM if name == "xmm0" and expected.width <= _XMM else getattr(ANYTHING, name)
        if expected.possible & bit & ~changed:  # it holds a value of the caller's own
            width = getattr(ANYTHING, name)
        elif expected.needed & bit:
            width = width if getattr(by_pointer, name) and width else min(width, whole) or whole
            kept.discard(name)
        elif not expected.possible & bit and by_pointer != ANYTHING:
            width = min(width, getattr(by_pointer, name))
            kept.discard(name)
        widths[name] = width
    x87 = results.x87
    if not by_pointer.x87 and not expected.possible & usage.BITS["st0"]:
        x87, kept = 0, kept - {"st0", "st1"}
    fitted = Results(**widths, x87=x87, signed=results.signed and 0 < widths["rax"] < 4)
    source = "its callers" if decision.source == "inference" and fitted != results else decision.source
    still_kept = [name for name in decision.kept if name in kept]
    return ResultDecision(replace(decision.clearing, results=fitted), still_kept, source)


def kept_for_callers(expected: Expected, changed: int) -> tuple[str, ...]:
    """The registers that a trampoline would clear although the function leaves them alone, and a caller may know it."""
    is_wide = expected.width > _XMM
    as_results = usage.RESULTS & ~usage.BITS["xmm1"] if is_wide else usage.RESULTS
    names = usage.names_of(expected.possible & ~(changed | as_results | usage.AVX512_ONLY))
    return tuple(name.replace("xmm", "ymm") for name in names) if is_wide else names
