"""Puts the recorder into a traced process, and serves it: see zeroize_patches.x86_64.search.recorder."""

import mmap
import os
import signal
from dataclasses import dataclass, field, replace
from functools import cache

from zeroize_patches.x86_64 import system
from zeroize_patches.x86_64.abi import PAGE
from zeroize_patches.x86_64.search import hooks, layout, recorder

from zeroize_rewrite._reports.search import Caller
from zeroize_rewrite._system import ptrace
from zeroize_rewrite._system.process import AT_ENTRY, ProcessFiles, auxiliary_vector, mapping_at, status_of

from .injection import ALL_BUT_TRAPS, SYSCALL, TRAP, system_call
from .modules import FrameRule, ModuleCache, ModuleSymbol

_ROLES: dict[str, recorder.AllocatorRole] = {
    **dict.fromkeys(("free", "free_sized", "free_aligned_sized", "sdallocx"), "free"),
    **dict.fromkeys(("malloc", "valloc", "pvalloc"), "malloc"),
    **dict.fromkeys(("memalign", "aligned_alloc"), "memalign"),
    "calloc": "calloc",
    "posix_memalign": "posix_memalign",
    "realloc": "realloc",
}
_NOP = b"\x90"
_MAP_NORESERVE, _MAP_FIXED_NOREPLACE, _MADV_WIPEONFORK = 0x4000, 0x100000, 18
# Far from where the kernel puts programs, heaps and libraries, so that none of those moves.
_AREA_HINT = 0x5000_0000_0000
_DETOUR_DISTANCES = (1 << 30, 1 << 28, 1 << 24, 1 << 21)  # below the allocator, within reach of a 32-bit jump
_MOST_RULES = 1 << layout.RULE_BITS - 1


class NotRecordedError(Exception):
    """The process runs on without the recorder. The message says why."""


@cache
def _program() -> tuple[bytes, dict[str, int]]:
    assembly = recorder.assemble()
    return recorder.link(assembly), assembly.labels


@dataclass
class Recording:
    """The recorder's state in one address space."""

    files: ProcessFiles
    modules: ModuleCache
    entry: int = 0
    displaced: bytes = b""  # from the program's entry point, while a breakpoint waits there
    area: int = 0
    injected: list[range] = field(default_factory=list)
    callers: dict[int, Caller | None] = field(default_factory=dict)  # by return address; None if that is not code
    failure: str | None = "it had not reached its entry point"

    def break_at_entry(self) -> None:
        """The loader has mapped the allocator by the time that the program's entry point runs."""
        self.entry = auxiliary_vector(self.files.auxiliary).get(AT_ENTRY, 0)
        displaced = self.files.read(self.entry, len(SYSCALL + TRAP))
        try:
            self.files.write(self.entry, TRAP)
        except OSError:
            self.failure = "its code cannot be changed"
        else:
            self.displaced = displaced

    def forked(self, files: ProcessFiles) -> "Recording":
        child = replace(self, files=files, injected=list(self.injected), callers=dict(self.callers))
        if child.area:
            child._enable()
        return child

    def handles_signal(self, stop: ptrace.WaitStatus) -> bool:
        """Deals with a trap or fault of the recorder's own. False if the signal is the program's."""
        if stop.signal not in (signal.SIGTRAP, signal.SIGSEGV, signal.SIGBUS):
            return False
        if ptrace.fault_address(stop.tid) is None:
            return False
        values = ptrace.general_registers(stop.tid)
        if self.displaced and stop.signal == signal.SIGTRAP and values["rip"] == self.entry + len(TRAP):
            self._start(stop.tid, values | {"rip": self.entry})
            return True
        if not self.area:
            return False
        labels, offset = _program()[1], values["rip"] - self.area
        if stop.signal == signal.SIGTRAP and offset == labels["walk.ask"] + len(TRAP):
            self.files.use_thread(stop.tid)
            resume = "walk.look_up" if self._add_rule(values["rax"]) else "intern"
        elif stop.signal != signal.SIGTRAP and labels["walk"] <= offset < labels["intern"]:
            resume = "intern"
        elif stop.signal != signal.SIGTRAP and labels["stamp"] <= offset < labels["leave"]:
            resume = "leave"
        else:
            return False
        ptrace.set_general_registers(stop.tid, values | {"rip": self.area + labels[resume]})
        return True

    def disable(self) -> None:
        """Makes the process fit to run without a tracer."""
        if self.displaced:
            self.files.write(self.entry, self.displaced)
        if self.area:
            self.files.put_word(self.area + layout.WORKSPACES_END, 0)
            self._stop_rule_requests()

    def _enable(self) -> None:
        self.files.put_word(self.area + layout.WORKSPACES_END, self.area + layout.RULES_AT)

    def _stop_rule_requests(self) -> None:
        self.files.write(self.area + _program()[1]["walk.ask"], _NOP)

    def _start(self, tid: int, values: dict[str, int]) -> None:
        displaced, self.displaced = self.displaced, b""
        mask = ptrace.exchange_signal_mask(tid, ALL_BUT_TRAPS)
        try:
            self.files.write(self.entry, SYSCALL + TRAP)
            self._install(tid, values)
            self.failure = None
        except NotRecordedError as error:
            self.failure = str(error)
        self.files.write(self.entry, displaced)
        ptrace.exchange_signal_mask(tid, mask)
        ptrace.set_general_registers(tid, values)

    def _install(self, tid: int, values: dict[str, int]) -> None:
        status = status_of(tid)
        if status["Threads"] != "1":
            raise NotRecordedError("a library started threads before the program did")
        if "shstk" in status.get("x86_Thread_features", ""):
            raise NotRecordedError("it runs with a shadow stack")
        if not (allocators := self._allocators()):
            raise NotRecordedError("no file of it has symbols for malloc and free")

        def call(number: int, *arguments: int) -> int:
            return system_call(tid, values, number, arguments)

        flags, code = system.PRIVATE_ANONYMOUS | _MAP_NORESERVE, mmap.PROT_READ | mmap.PROT_EXEC
        if (area := call(system.MMAP, _AREA_HINT, layout.AREA_SIZE, code, flags, -1, 0)) < 0:
            raise NotRecordedError(f"it could not map the recorder ({os.strerror(-area)})")
        self.injected.append(range(area, area + layout.AREA_SIZE))
        tables = area + layout.CODE_SIZE, layout.AREA_SIZE - layout.CODE_SIZE
        failure = call(system.MPROTECT, *tables, system.READ_WRITE)
        if failure := failure or call(system.MADVISE, area + layout.WORKSPACES_END, PAGE, _MADV_WIPEONFORK):
            raise NotRecordedError(f"it could not map the recorder ({os.strerror(-failure)})")
        call(system.MADVISE, *tables, mmap.MADV_NOHUGEPAGE)  # or each row that is touched would take 2 MiB
        self.files.write(area, _program()[0])
        jumps: dict[int, bytes] = {}
        for functions in allocators:
            near = min(symbol.address for symbol in functions.values()) & -PAGE
            for page in (near - distance for distance in _DETOUR_DISTANCES if distance < near):
                if call(system.MMAP, page, PAGE, code, flags | _MAP_FIXED_NOREPLACE, -1, 0) == page:
                    break
            else:
                raise NotRecordedError("there is no free page near its allocator")
            self.injected.append(range(page, page + PAGE))
            jumps |= self._write_detours(functions, page, area)
        self.area = area
        self._enable()
        for address, jump in jumps.items():
            self.files.write(address, jump)

    def _allocators(self) -> list[dict[str, ModuleSymbol]]:
        """The functions of each file that has both malloc and free, at their addresses in the process."""
        allocators = {}
        for mapping in self.files.mappings():
            module = self.modules.symbols(self.files.file_of(mapping)) if "x" in mapping.access else None
            if module and (bias := module.bias(mapping)) is not None:
                functions = module.functions(frozenset(_ROLES))
                if {"malloc", "free"} <= functions.keys():
                    allocators[bias] = {name: s._replace(address=s.address + bias) for name, s in functions.items()}
        return list(allocators.values())

    def _write_detours(self, functions: dict[str, ModuleSymbol], page: int, area: int) -> dict[int, bytes]:
        """Gives the jumps that lead to the detours, by address. They are written last, all or none."""
        jumps: dict[int, bytes] = {}
        for name, (address, size, _) in functions.items():
            if address not in jumps:
                detour, entry = page + len(jumps) * hooks.LONGEST_DETOUR, area + _program()[1][_ROLES[name]]
                if hook := hooks.hook(self.files.read(address, size), address, detour, entry):
                    self.files.write(detour, hook.detour)
                    jumps[address] = hook.jump
                elif name in ("malloc", "free", "calloc", "realloc"):
                    raise NotRecordedError(f"the first instructions of its {name} cannot be moved")
        return jumps

    def _add_rule(self, address: int) -> bool:
        if len(self.callers) >= _MOST_RULES:
            self._stop_rule_requests()
            return False
        self.callers[address], rule = self._describe(address)
        index = layout.rule_index(address)
        while True:
            row = self.area + layout.RULES_AT + index * layout.RULE.size
            if self.files.word(row) in (0, address):
                break
            index = (index + 1) % (1 << layout.RULE_BITS)
        content = layout.RULE.pack(address, *rule)
        self.files.write(row + 8, content[8:])  # before the key, since other threads are running
        self.files.write(row, content[:8])
        return True

    def _describe(self, address: int) -> tuple[Caller | None, FrameRule]:
        """This cannot wait for the search, since the library may be unloaded before it."""
        mapping = mapping_at(self.files.mappings(), address)
        if mapping is None or "x" not in mapping.access or any(address in each for each in self.injected):
            return None, FrameRule()
        path = self.files.file_of(mapping) if mapping.is_file else None
        module = self.modules.symbols(path)
        if module is None or (bias := module.bias(mapping)) is None:
            return Caller(None, None, address), FrameRule()
        call = address - bias - 1  # a call may be its function's last instruction
        frames = self.modules.frames(path)
        rule = frames.rule_at(call) if frames else FrameRule()
        return Caller(module.name_at(call), mapping.name, address - bias), rule
