"""Finds the limits of one rewrite that no other field of its report shows, each with a note that says where."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from zeroize_analysis import libc
from zeroize_analysis.elf.unknowns import is_filter, unknown_parts
from zeroize_analysis.facts import Problem
from zeroize_analysis.program.reach import CALLBACK
from zeroize_analysis.program.results import ResultAnalysis
from zeroize_analysis.program.unexplained import held_as_offsets
from zeroize_patches.x86_64.stand_ins import DEALLOCATORS

from zeroize_rewrite._core.plan.analysed import AnalysedLibrary
from zeroize_rewrite._core.plan.constructors import has_work_of_its_own, loader_functions
from zeroize_rewrite._core.plan.heap import unwiped_frees
from zeroize_rewrite._core.plan.plan import Plan
from zeroize_rewrite._reports.limits import DEEP_C_LIBRARY, DEEP_POINTER, UNLINKED_IMPORT
from zeroize_rewrite._reports.text import some

_PROTECTING = frozenset(("mprotect", "pkey_mprotect"))


class Limit(NamedTuple):
    text: str  # completes "but ..."
    note: str | None = None  # None where the report already says where it applies


def find_limits(library: AnalysedLibrary, plan: Plan) -> list[Limit]:
    finders = (_of_results, _of_the_analysis, _of_outside_code, _of_leaving, _of_the_heap, _of_isolation)
    return [limit for finder in finders for limit in finder(library, plan)]


def left_to_run(library: AnalysedLibrary, plan: Plan) -> Iterator[str]:
    """What no file can wipe by itself, since it cannot see what the rest of the process does."""
    entries = [entry for entry in plan.boundary.entries if entry.spec]
    frees = library.image.is_static or not _imports(library).isdisjoint(DEALLOCATORS)
    if frees and not all(entry.wipes_heap for entry in entries):
        yield "freed memory"
    # Those on an alternate stack, and those that AMX has made too long for the tripwire.
    if entries and plan.additions.settings.signals != "ignore":
        yield "some signals' frames"
    if plan.lingering.unwiped:
        yield "the stack below some waits in other code"
    # One that lands within its own call loses its floor if the trail is full, or a frameless call its start time.
    may_land_inside = not libc.SETJMPS.isdisjoint(_imports(library))
    longjmps = (each for each in plan.additions.leavings if each.is_longjmp)
    if plan.lingering.callbacks or any(may_land_inside or not each.ends_frames for each in longjmps):
        yield "the frames that some longjmps leave"


def _of_results(library: AnalysedLibrary, plan: Plan) -> Iterator[Limit]:
    """The first such function is enough, since a large library has thousands to walk."""
    code = ResultAnalysis(library.image, library.program)
    undeclared_first = sorted(plan.boundary.entries, key=lambda entry: entry.address in library.exports)
    for entry in () if library.part else undeclared_first:
        prototype = library.prototype(entry.address) if entry.spec and entry.spec.clearing.results.rax else None
        if prototype and prototype.may_be_void and "rax" not in entry.kept and code.may_leave_in_rax(entry.address):
            yield Limit(
                "an undeclared void function may leave 8 bytes in rax",
                f"rax is kept after functions such as {entry.names[0]}, which may be void; a --header settles that",
            )
            return


def _of_the_analysis(library: AnalysedLibrary, plan: Plan) -> Iterator[Limit]:
    image, program = library.image, library.program
    if is_filter(image):
        yield Limit("the loader may take a filter's exports from another library")
    if len(unknown_parts(image)) > is_filter(image):
        yield Limit("a part of the file is not understood, or may change")
    if held := held_as_offsets(image, program):
        yield Limit(
            "a function that only an offset may lead to is not wiped",
            f"the file may hold the offsets of {some(map(program.name, held))}; name those that run with --entry",
        )
    if plan.uncleaned:
        yield Limit("an exception leaves some functions without a wipe")


def _of_outside_code(library: AnalysedLibrary, plan: Plan) -> Iterator[Limit]:
    program, reserved = library.program, plan.depths.reserves.allowances
    escaping = sorted(program.escaping) if CALLBACK in reserved else []
    if unmarkable := [at for at in escaping if plan.depths.reach[at].lost or at in program.pinned]:
        names = ", ".join(map(program.name, unmarkable))
        yield Limit(DEEP_POINTER, f"a call through a pointer may reach these, whose depth is not recorded: {names}")
    if not library.allowances.rarely_passed.isdisjoint(reserved):
        yield Limit(DEEP_C_LIBRARY)
    if unlinked := sorted(filter(library.allowances.is_unexplained, _imports(library) & reserved.keys())):
        note = f"no library that it links defines {some(unlinked)}; see `allowances.imports` in a --policy"
        yield Limit(UNLINKED_IMPORT, note)


def _of_leaving(library: AnalysedLibrary, plan: Plan) -> Iterator[Limit]:
    if uncleared := plan.lingering.uncleared:
        note = f"a callback may get what an earlier call left in registers: {_by_reason(uncleared)}"
        yield Limit("some callbacks get what an earlier call left in registers", note)
    if plan.suspensions:
        yield Limit(
            "a call that may have left a coroutine on its stack is not wiped while it waits",
            f"a longjmp may leave a coroutine on the stack under {_calls_at(plan.suspensions)}",
        )


def notes_without_run(library: AnalysedLibrary, plan: Plan) -> Iterator[str]:
    """Says where `left_to_run` applies."""
    if plan.lingering.unwiped and not library.is_for_run:
        yield f"nothing is wiped before some calls to code that may wait: {_by_reason(plan.lingering.unwiped)}"
    if plan.lingering.callbacks and not library.is_for_run:
        yield (
            "the frames of an open call stay if a callback leaves it by longjmp, or by an exception under a private"
            f" copy of LLVM's or libunwind's unwinder; one may run under {_calls_at(plan.lingering.callbacks)}"
        )


def _by_reason(problems: Sequence[Problem]) -> str:
    reasons = dict.fromkeys(problem.reason for problem in problems)
    return "; ".join(f"for {_calls_at([p.address for p in problems if p.reason == why])}, {why}" for why in reasons)


def _calls_at(addresses: Sequence[int]) -> str:
    return f"the {'call' if len(addresses) == 1 else 'calls'} at {some(map(hex, addresses))}"


def _of_the_heap(library: AnalysedLibrary, plan: Plan) -> Iterator[Limit]:
    wipes = any(entry.wipes_heap for entry in plan.boundary.entries)
    if wipes and not library.options.isolate_heap and (names := ", ".join(unwiped_frees(library))):
        yield Limit(
            "a block that is released through a pointer is not wiped",
            f"a block that is released through a pointer to {names} is not wiped",
        )
    if any(profile.interface for profile in library.allocators.profiles) and plan.releases.sites:
        yield Limit("a linked allocator does not wipe what it takes back by shrinking a block or resetting an arena")
    if library.allocators.pools:
        yield Limit("a pool is not wiped where its release function is inlined")
    if (wipes or library.allocators.pools) and not _PROTECTING.isdisjoint(_imports(library)):
        yield Limit("it would crash on freeing a block with a page that it has protected")


def _of_isolation(library: AnalysedLibrary, plan: Plan) -> Iterator[Limit]:
    image, program, isolation = library.image, library.program, plan.additions.settings.isolation
    if isolation and isolation.keys != "require":
        yield Limit("other threads can read a private stack where there is no protection key")
    if plan.staying_callbacks:
        yield Limit("some callbacks run on the private stack")
    unwrapped = sorted(loader_functions(image, program) - library.public) if library.options.isolate_heap else []
    if not library.part and (working := [at for at in unwrapped if has_work_of_its_own(image, program, at)]):
        names = some(map(program.name, working))
        yield Limit("constructors are not wiped", f"under --isolate-heap these constructors are not wiped: {names}")


def _imports(library: AnalysedLibrary) -> set[str]:
    return {symbol.name for symbol in library.image.symbols if not symbol.defined}
