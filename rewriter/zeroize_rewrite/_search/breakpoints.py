"""Breakpoints on named functions of a traced process, in the files that it has loaded and those that it loads later.

A breakpoint is never lifted to get past it, so no other thread can slip by meanwhile. The thread goes on at a copy of
the instruction that the breakpoint covers.
"""

import mmap
import signal
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from zeroize_patches.x86_64 import system
from zeroize_patches.x86_64.search import hooks

from zeroize_rewrite._system import ptrace
from zeroize_rewrite._system.process import MappedRange, ProcessFiles

from .injection import ALL_BUT_TRAPS, SYSCALL, TRAP, run_to_trap, system_call
from .modules import ModuleCache

_LOADER_EVENT = "_dl_debug_state"  # glibc and musl call it whenever their list of files changes, before any constructor
# Far from where the kernel puts programs, heaps and libraries, so that none of those moves.
_COPIES_HINT, _COPIES_SIZE = 0x4F00_0000_0000, 1 << 20
_LONGEST_INSTRUCTION = 15


class _Site(NamedTuple):
    name: str
    file: str
    covered: bytes
    copy: int


class Call(NamedTuple):
    """A thread that stands at the start of a function."""

    name: str
    file: str
    tid: int
    registers: dict[str, int]


@dataclass
class Breakpoints:
    """Those of one address space."""

    files: ProcessFiles | None  # None in a child that does not let its memory be read
    modules: ModuleCache
    names: frozenset[str]
    failures: set[str]  # shared by all processes
    code: list[MappedRange] = field(default_factory=list)
    read_only: list[MappedRange] = field(default_factory=list)  # of the files that have code
    _sites: dict[int, _Site] = field(default_factory=dict)
    _free: range = range(0)  # room for copies

    def start(self, tid: int) -> None:
        """At the stop after an exec. That is still within the system call, so the process first runs into a trap."""
        assert self.files is not None
        entry = ptrace.general_registers(tid)["rip"]
        covered = self.files.read(entry, len(SYSCALL + TRAP))
        self.files.write(entry, TRAP)
        mask = ptrace.exchange_signal_mask(tid, ALL_BUT_TRAPS)
        values = run_to_trap(tid) | {"rip": entry}
        self.files.write(entry, SYSCALL + TRAP)
        arguments = _COPIES_HINT, _COPIES_SIZE, mmap.PROT_READ | mmap.PROT_EXEC, system.PRIVATE_ANONYMOUS, -1, 0
        if (area := system_call(tid, values, system.MMAP, arguments)) > 0:
            self._free = range(area, area + _COPIES_SIZE, hooks.LONGEST_DISPLACED)
        self.files.write(entry, covered)
        ptrace.exchange_signal_mask(tid, mask)
        ptrace.set_general_registers(tid, values)
        self._follow_loader(tid)

    def forked(self, files: ProcessFiles | None) -> "Breakpoints":
        return replace(self, files=files, _sites=dict(self._sites))

    def call_at(self, stop: ptrace.WaitStatus) -> Call | None:
        """Sets the thread up to go on. None if the signal is not from one of these breakpoints."""
        if stop.signal != signal.SIGTRAP or ptrace.fault_address(stop.tid) is None:
            return None
        values = ptrace.general_registers(stop.tid)
        if (site := self._sites.get(values["rip"] - len(TRAP))) is None:
            return None
        ptrace.set_general_registers(stop.tid, values | {"rip": site.copy})
        if site.name == _LOADER_EVENT:
            self._follow_loader(stop.tid)
        return Call(site.name, site.file, stop.tid, values)

    def remove(self) -> None:
        for address, site in self._sites.items():
            if self.files and self.files.read(address, len(TRAP)) == TRAP:
                self.files.write(address, site.covered)

    def _follow_loader(self, tid: int) -> None:
        if self.files is None:
            return
        self.files.use_thread(tid)
        known, mappings = set(self.code), self.files.mappings()
        self.code = [each for each in mappings if each.is_file and "x" in each.access]
        with_code = {each.name for each in self.code}
        self.read_only = [each for each in mappings if each.name in with_code and "w" not in each.access]
        for gone in known.difference(self.code):
            for address in [at for at in self._sites if gone.start <= at < gone.end]:
                if self.files.read(address, len(TRAP)) != TRAP:  # or the mapping was only split, or its file renamed
                    del self._sites[address]
        for mapping in self.code:
            if mapping not in known:
                self._add_file(self.files, mapping)

    def _add_file(self, files: ProcessFiles, mapping: MappedRange) -> None:
        path = files.file_of(mapping)
        if (module := self.modules.symbols(path)) is None or (bias := module.bias(mapping)) is None:
            return
        if functions := module.addresses(self.names | {_LOADER_EVENT}):
            if (others := self.modules.other_entrances(path)) is None:
                self.failures.add(f"the manifest of {mapping.name} cannot be read, so its own calls were not watched")
                others = {}
            for symbol, name in functions.items():
                for address in (symbol + bias, *(other + bias for other in others.get(symbol, ()))):
                    if mapping.start <= address < mapping.end and address not in self._sites:
                        self._add_site(files, address, name, mapping.name)

    def _add_site(self, files: ProcessFiles, address: int, name: str, file: str) -> None:
        code = files.read(address, _LONGEST_INSTRUCTION)
        if not self._free or (copy := hooks.displaced(code, address, self._free.start)) is None:
            self.failures.add(f"{name} in {file} could not be watched, so keys may have been missed")
            return
        files.write(self._free.start, copy)
        self._sites[address], self._free = _Site(name, file, code[: len(TRAP)], self._free.start), self._free[1:]
        files.write(address, TRAP)
