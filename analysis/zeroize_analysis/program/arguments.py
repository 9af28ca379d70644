"""Finds the functions whose stack arguments a callee reads for them, through an address in their frame."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from zeroize_analysis import libc
from zeroize_analysis.facts import RETURN_ADDRESS, CallSite, Function, Problem
from zeroize_analysis.x86_64.decode import RSP
from zeroize_analysis.x86_64.summary import PassedRegister, Summary

_Register = tuple[int, int]  # a function, and a register as it comes in
_WORD = 0xFF  # as a bit for each byte
_SIXTEEN_WORDS = (1 << 128) - 1


def read_by_callees(functions: Mapping[int, Function], summaries: Mapping[int, Summary]) -> dict[int, Problem]:
    reads, found = _reads(functions, summaries), dict[int, Problem]()
    for address, function in functions.items():
        for call, passed in _passed(function, summaries[address]):
            if passed.origin is not None or (call.is_tail and passed.register == RSP):
                continue
            is_read = any(_reaches(reads.get((callee, passed.register), 0), passed) for callee in call.functions)
            if is_read or (passed.is_below_saved_rsp and passed.register == RSP and _is_uncounted(call, functions)):
                found.setdefault(address, Problem("a callee may read them through its frame", call.address))
    return found


def _reaches(reads: int, passed: PassedRegister) -> bool:
    """Code that would read the return address too was written for a larger object, and takes another path here."""
    if passed.is_below_saved_rsp:
        return bool(reads >> passed.distance & _WORD)
    from_return_address = reads << RETURN_ADDRESS >> passed.distance
    return not from_return_address & _WORD and bool(from_return_address >> RETURN_ADDRESS & _SIXTEEN_WORDS)


def _passed(function: Function, summary: Summary) -> Iterator[tuple[CallSite, PassedRegister]]:
    return ((call, passed) for call in function.calls for passed in summary.transfers[call.address].passed)


def _is_uncounted(call: CallSite, functions: Mapping[int, Function]) -> bool:
    if call.is_open or any(libc.describe(name).has_stack_arguments for name in call.imports):
        return True
    return any(functions[callee].hidden_arguments for callee in call.functions)


def _reads(functions: Mapping[int, Function], summaries: Mapping[int, Summary]) -> dict[_Register, int]:
    """What a function reads through each register, itself or in the callees that it passes the register to."""
    reads, sources = dict[_Register, int](), defaultdict[_Register, set[_Register]](set)
    for address, function in functions.items():
        reads |= {(address, number): read for number, read in summaries[address].reads_through.items()}
        for call, passed in _passed(function, summaries[address]):
            if (origin := RSP if call.is_tail and passed.register == RSP else passed.origin) is not None:
                for callee in call.functions:
                    sources[callee, passed.register].add((address, origin))
    pending = [*reads]
    while pending:
        read = reads[register := pending.pop()]
        for source in sources.get(register, ()):
            if read & ~reads.get(source, 0):
                reads[source] = reads.get(source, 0) | read
                pending.append(source)
    return reads
