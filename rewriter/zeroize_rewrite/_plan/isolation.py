"""Where --isolate applies."""

from collections.abc import Sequence

from zeroize_analysis import libc
from zeroize_analysis.elf.image import align_up
from zeroize_analysis.program.bounds import Bounded
from zeroize_analysis.program.reach import CALLBACK
from zeroize_patches.specs import Isolated, Isolation, SecretOutput, Trampoline
from zeroize_patches.x86_64.abi import ARGUMENTS, PAGE
from zeroize_patches.x86_64.isolation.switch import LONGEST_OUTPUT

from zeroize_rewrite._errors import InputError
from zeroize_rewrite._knowledge.policy import FunctionRule

from .analysed import AnalysedLibrary
from .depths import Depths
from .passing import Passing
from .reserves import Reserve

# Address space only: a page counts once it is touched. Signal handlers and imports past their allowance run here too.
_SPARE = 256 << 10
# Where no bound is known, or the user's code may run, as much as a thread usually has.
_USUAL_STACK = 8 << 20


def _is_wanted(library: AnalysedLibrary, rule: FunctionRule) -> bool:
    return (library.options.isolate or bool(rule.secret_outputs)) if rule.isolate is None else rule.isolate


def plan_isolated(
    library: AnalysedLibrary, address: int, passing: Passing, reserve: Reserve
) -> tuple[Isolated | None, str | None]:
    """How the entry point moves to a private stack, or why it cannot although that is wanted."""
    names = library.names(address)
    rule = library.knowledge.rule(names)
    if not _is_wanted(library, rule):
        return None, None
    # The program's own code would run on the fibre for as long as it likes, with its signals blocked.
    if library.options.protection_keys != "off" and reserve.allowances & libc.FIBRE_CALLS:
        return None, "it makes or runs a fibre, where signals would stay blocked; --protection-keys off isolates it"
    prototype, arguments = library.prototype(address), passing.size
    if rule.variadic and rule.stack_bytes:
        arguments = rule.stack_bytes  # the most that any call passes, on the user's word
    elif not passing.is_counted:
        why = "it is variadic" if prototype and prototype.variadic else passing.hidden or passing.forwards
        return (
            None,
            f"{why}, so its stack arguments cannot be counted; give --header FILE, or `stack_bytes` in a --policy",
        )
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
    return Isolated(arguments, tuple(outputs)), None


def plan_isolation(library: AnalysedLibrary, depths: Depths, entries: Sequence[Trampoline]) -> Isolation | None:
    sizes = []
    for entry in entries:
        if entry.isolated:
            bound, allowances = depths.bounds[entry.real], depths.reserves.functions[entry.real].allowances
            size = bound.size if isinstance(bound, Bounded) else 0
            if CALLBACK in allowances or not isinstance(bound, Bounded):
                size += _USUAL_STACK
            outputs = sum(output.length or LONGEST_OUTPUT for output in entry.isolated.outputs)
            sizes.append(size + entry.reserve + entry.isolated.stack_arguments + outputs)
    return Isolation(align_up(max(sizes) + _SPARE, PAGE), library.options.protection_keys) if sizes else None
