"""Decides which entry points run on a private stack under --isolate, and how large that stack is."""

from collections.abc import Sequence

from zeroize_analysis import libc
from zeroize_analysis.elf.structures import align_up
from zeroize_analysis.program.bounds import Bounded
from zeroize_analysis.program.reach import CALLBACK
from zeroize_patches.specs import CallerStackCall, Isolated, Isolation, SecretOutput, Trampoline
from zeroize_patches.x86_64.abi import ARGUMENTS, PAGE
from zeroize_patches.x86_64.isolation.switch import LONGEST_OUTPUT

from zeroize_rewrite._core.knowledge.policy import FunctionRule
from zeroize_rewrite._errors import InputError

from .analysed import AnalysedLibrary
from .callbacks import is_kept
from .depths import Depths
from .heap import protects_heap
from .reserves import Reserve
from .strategy import Passing

# Address space only: a page counts once it is touched. Signal handlers and imports past their allowance run here too.
_SPARE = 256 << 10
# Where no bound is known, or another file's code may run, as much as a thread usually has.
_USUAL_STACK = 8 << 20
# Finding a private stack takes this much of the caller's.
_LEAST_EXTRA_STACK = 2048


def _is_wanted(library: AnalysedLibrary, rule: FunctionRule) -> bool:
    options = library.options
    return (
        (options.isolate or options.isolate_heap or bool(rule.secret_outputs)) if rule.isolate is None else rule.isolate
    )


def _stack_arguments(library: AnalysedLibrary, address: int, rule: FunctionRule, passing: Passing) -> int | None:
    """The bytes to copy to the private stack: those that the function reads, or the most that any call passes."""
    if rule.variadic and rule.stack_bytes:
        return rule.stack_bytes
    if passing.is_counted or (address in library.destructors and address not in library.exports):
        return passing.size
    most = library.part.most_arguments.get(address) if library.part else None
    if most is None:
        most = rule.most_stack_bytes
    return None if most is None else max(most, passing.size)


def plan_isolated(
    library: AnalysedLibrary, address: int, passing: Passing, reserve: Reserve
) -> tuple[Isolated | None, str | None]:
    """How the entry point moves to a private stack, and why it does not although that is wanted."""
    names, options = library.names(address), library.options
    rule = library.knowledge.rule(names)
    is_wanted, why_not = _is_wanted(library, rule), None
    # The program's own code would run on the fibre for as long as it likes, with its signals blocked.
    if is_wanted and options.protection_keys != "off" and reserve.allowances & libc.FIBRE_CALLS:
        why_not = "it makes or runs a fibre, where signals would stay blocked; --protection-keys off isolates it"
    stays = not is_wanted or why_not is not None
    if stays and not options.isolate_heap:
        return None, why_not
    prototype, arguments = library.prototype(address), _stack_arguments(library, address, rule, passing)
    if arguments is None:
        why = "it is variadic" if prototype and prototype.variadic else passing.hidden or passing.forwards
        remedy = "give --header FILE, or `most_stack_bytes` in a --policy"
        return None, f"{why}, so its stack arguments cannot be counted; {remedy}"
    copy_size_is_upper_bound = not passing.is_counted and 0 < arguments <= PAGE
    if stays:  # it must still be able to reach the protected heap
        return Isolated(
            arguments, (), copy_size_is_upper_bound, caller_stack_call=CallerStackCall(arguments, 0, "import")
        ), why_not
    integers = [p for p in prototype.parameters if p.kind in ("integer", "pointer", "callback")] if prototype else []
    outputs = []
    for output in rule.secret_outputs:
        count = len(integers) or len(ARGUMENTS) + arguments // 8
        if max(output.argument, output.length_argument or 0) > count:
            raise InputError(f"a secret output of {names[0]} names an argument that it does not have")
        if integers and integers[output.argument - 1].kind != "pointer":
            raise InputError(f"argument {output.argument} of {names[0]} is not a pointer, so it cannot be an output")
        is_narrow = bool(integers and output.length_argument and integers[output.length_argument - 1].size < 8)
        outputs.append(SecretOutput(output.argument, output.length, output.length_argument, is_narrow))
    return Isolated(arguments, tuple(outputs), copy_size_is_upper_bound, protects_heap(library, address)), None


def plan_isolation(library: AnalysedLibrary, depths: Depths, entries: Sequence[Trampoline]) -> Isolation | None:
    sizes = []
    for entry in entries:
        if entry.isolated:
            bound, allowances = depths.bounds[entry.real], depths.reserves.functions[entry.real].allowances
            size = bound.size if isinstance(bound, Bounded) else 0
            if CALLBACK in allowances or not isinstance(bound, Bounded) or library.options.isolate_heap:
                size += _USUAL_STACK
            outputs = sum(output.length or LONGEST_OUTPUT for output in entry.isolated.outputs)
            sizes.append(size + entry.reserve + entry.isolated.stack_arguments + outputs)
    if not sizes:
        return None
    if (library.options.extra_stack or _LEAST_EXTRA_STACK) < _LEAST_EXTRA_STACK:
        raise InputError(f"--isolate needs an --extra-stack of at least {_LEAST_EXTRA_STACK} bytes")
    pointers = (call for each in library.program.functions.values() for call in each.calls if call.route == "pointer")
    reached = library.program.escaping_imports.union(*(call.imports for call in pointers))
    return Isolation(
        stack_size=align_up(max(sizes) + _SPARE, PAGE),
        keys=library.options.protection_keys,
        blocks_signals=library.options.signal_handlers == "any",
        has_heap=library.options.isolate_heap,
        kept_imports=tuple(sorted(filter(is_kept, reached))),
    )
