"""Where --isolate and --wipe-heap apply."""

from collections.abc import Sequence

from zeroize_analysis.elf.image import align_up
from zeroize_analysis.program.bounds import Bounded
from zeroize_analysis.program.graph import callees_first
from zeroize_analysis.program.reach import CALLBACK
from zeroize_patches.specs import Isolated, Isolation, SecretOutput, Trampoline
from zeroize_patches.x86_64.abi import ARGUMENTS, PAGE
from zeroize_patches.x86_64.heap import stand_ins
from zeroize_patches.x86_64.isolation.switch import LONGEST_OUTPUT

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._knowledge.prototype import Prototype

from .analysed import AnalysedLibrary

# Address space only: a page counts once it is touched. Signal handlers and imports past their allowance run here too.
_SPARE = 256 << 10
# Where no bound is known, or the user's code may run, as much as a thread usually has.
_USUAL_STACK = 8 << 20


def wants_isolation(library: AnalysedLibrary, names: Sequence[str]) -> bool:
    rule = library.knowledge.rule(names)
    return (library.knowledge.options.isolate or bool(rule.secret_outputs)) if rule.isolate is None else rule.isolate


def plan_isolated(
    library: AnalysedLibrary, names: Sequence[str], arguments: int | None, prototype: Prototype | None
) -> Isolated | None:
    """None also where it is wanted but the arguments cannot be counted, and so cannot be moved to another stack."""
    rule = library.knowledge.rule(names)
    if arguments is None and rule.variadic and rule.stack_bytes:
        arguments = rule.stack_bytes  # the most that any call passes, on the user's word
    if arguments is None or not wants_isolation(library, names):
        return None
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
    return Isolated(arguments, tuple(outputs))


def plan_isolation(library: AnalysedLibrary, entries: Sequence[Trampoline]) -> Isolation | None:
    sizes = []
    for entry in entries:
        if entry.isolated:
            bound, allowances = library.bounds[entry.real], library.reserves.functions[entry.real].allowances
            size = bound.size + _USUAL_STACK * (CALLBACK in allowances) if isinstance(bound, Bounded) else _USUAL_STACK
            outputs = sum(output.length or LONGEST_OUTPUT for output in entry.isolated.outputs)
            sizes.append(size + entry.reserve + entry.isolated.stack_arguments + outputs)
    return Isolation(align_up(max(sizes) + _SPARE, PAGE), library.knowledge.options.protection_keys) if sizes else None


def wants_wiped_heap(library: AnalysedLibrary, names: Sequence[str]) -> bool:
    chosen = library.knowledge.rule(names).wipe_heap
    return library.knowledge.options.wipe_heap if chosen is None else chosen


def wiping_functions(library: AnalysedLibrary, roots: Sequence[int]) -> set[int]:
    """The functions whose calls to free are led through the stand-ins: all that `roots` can reach."""
    functions, anywhere = library.program.functions, -1

    def callees(address: int) -> list[int]:
        if address == anywhere:
            return list(library.program.escaping)
        return [callee for call in functions[address].calls for callee in (*call.functions, *[anywhere] * call.is_open)]

    if (
        roots
        and library.knowledge.options.wipe_heap
        and all(r.wipe_heap is None for p in library.knowledge.policies for r in p.functions)
    ):
        return set(functions)  # destructors too
    return set(callees_first(roots, callees)) - {anywhere}


def unwiped_releases(library: AnalysedLibrary) -> list[str]:
    """Those that a pointer can lead to. It must still compare equal to the real function, so it is left alone."""
    calls = (
        call for function in library.program.functions.values() for call in function.calls if call.route == "pointer"
    )
    reached = library.program.escaping_imports.union(*(call.imports for call in calls))
    return sorted(reached & set(stand_ins.RELEASES))
