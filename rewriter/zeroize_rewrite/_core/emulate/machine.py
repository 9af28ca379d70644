"""One library, loaded and constructed. Every call starts from that same state."""

import struct
from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import unicorn
from unicorn import x86_const as x86
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import OBJECT, Symbol, align_up
from zeroize_analysis.errors import CorruptError
from zeroize_analysis.facts import Instruction
from zeroize_analysis.x86_64.decode import R8, R9, R11, RAX, RBP, RBX, RCX, RDI, RDX, RSI, RSP
from zeroize_patches.specs import RUN_DESCRIPTORS, RUN_WIPES
from zeroize_patches.x86_64.abi import PAGE

from . import loader
from .calls import EVENT_COST, GIVEN_BUDGET, Aftermath, ArgumentUse, Buffer, Registers, Run, TrialCall
from .cpu import BREAKPOINT, GENERAL, TRAP, Cpu
from .endings import AbortedError, FaultError, StoppedError, TooLongError, UnmodelledError
from .imports import CALLBACK, Imports
from .instructions import read_line
from .memory import EXECUTE, READ, WORD_MASK, WRITE, Region
from .system import C_LIBRARY, ERRNO, HEAP

STACK_END, PAINT = 0x7FFF_0000_0000, 0xA5
_BUFFERS, _BUFFER_SPACING = 0x5000_0000_0000, 0x1_0000_0000
_VECTORS = tuple(x86.UC_X86_REG_XMM0 + number for number in range(16))
_ARGUMENTS = (RDI, RSI, RDX, RCX, R8, R9)
_CALLERS_FRAME = 2 * PAGE
_UNMAPPED = 1 << 32  # an imported variable lies this far past its cell
# Of an import, of decoding a block for the first time, and of setting the machine back for a run.
_TRAP_COST, _DECODING_COST, _RUN_COST = 15 * EVENT_COST, 60 * EVENT_COST, 250 * EVENT_COST
_REPAINTED = 4 * PAGE
_WATCHED_ARGUMENTS = 256  # bytes above the return address
# What each import leaves in rdx, xmm0 and xmm1, none of which holds its result.
LEFT_BY_IMPORT = 0x1EF7_1EF7_1EF7_1EF7
_ONE_AND_A_HALF = 0x3FF8_0000_3FC0_0000  # about that as a double, and exactly as a float
_MXCSR_CONTROL, _TRACE_MASK = 0xFFC0, (1 << 62) - 1

# The code outside the library, in cells of 16 bytes. Each import is `int3; ret`.
_CELL = 16
_ONCE, _TLS_RESOLVER, _RETURNS, _IMPORTS = (C_LIBRARY + _CELL * cell for cell in (0, 1, 2, 4))
_OWN_CODE = {
    _ONCE: "50 ffd6 58 eb3a",  # push rax; call rsi; pop rax; jmp to the first import, which only returns 0
    _TLS_RESOLVER: "488b4008 c3",  # mov rax, [rax + 8]; ret
}


@dataclass(frozen=True)
class Setting:
    """What no call's result may depend on."""

    base: int = 0x7F00_0000_0000
    paint: int = PAINT
    shift: int = 0  # of the stack, and of what the caller has in its own registers
    repaints: bool = False  # over what each callee leaves, as a wipe inside the call would


USUAL = Setting()
# Code that reads an uninitialised buffer may only tell zero from the rest.
DISTURBED = tuple(Setting(0x7E13_5724_6000, paint, 0x1130, repaints=True) for paint in (0x3C, 0))


@dataclass(frozen=True)
class Library:
    image: Image
    imports: Sequence[str]  # the same list for stock and hardened, so that their addresses agree
    stack_size: int
    trampolines: Mapping[int, int]  # by the function's address in the stock library
    added_code: int  # where it starts
    realloc_over_allocates: bool = True  # as the copy's stand-in does, so that both heaps have the same addresses
    constructor_budget: int = GIVEN_BUDGET  # for all of them together
    most_constructors: int | None = None
    added_imports: Collection[str] = ()


class Machine:
    def __init__(self, library: Library, setting: Setting = USUAL, traces_accesses: bool = False) -> None:
        self.library, self.setting, self.base = library, setting, 0 if library.image.is_fixed else setting.base
        self._processor = Cpu()
        self._cpu, self.memory, self.system = self._processor.unicorn, self._processor.memory, self._processor.system
        self.stack = self.memory.map(STACK_END - library.stack_size, library.stack_size)
        self.top = STACK_END - _CALLERS_FRAME - setting.shift  # the caller's rsp
        self.lines: dict[int, Instruction | None] = {}  # by block: the branch that ends it, if one does
        self.entry_rsp: int | None = None  # with which the last call reached the library's own code
        self.timeouts = self.constructed = 0  # the second counts constructors up to the first that ran too long
        self.work = 0  # of all that it has done, in the unit of a call's budget
        self.arguments_used = ArgumentUse()  # the furthest since this was last reset
        self.names_accesses = False  # each access in a trace is then preceded by ~address of its instruction
        self._painted = bytes([setting.paint]) * len(self.stack.pages)
        self._models = Imports(self.system, self._observe, library.realloc_over_allocates).models
        self._import_addresses = {name: _IMPORTS + _CELL * n for n, name in enumerate([CALLBACK, *library.imports])}
        self._import_names = {address: name for name, address in self._import_addresses.items()}
        self._return_address = _RETURNS + _CELL if setting.shift else _RETURNS
        self._modelled: dict[int, Instruction] = {}
        self._buffers: dict[int, Region] = {}
        self._trace, self._budget, self._entry = array("q"), 0, 0
        self._resume: int | None = None
        self._fault: int | None = None
        self._traces_accesses, self._is_overrun = traces_accesses, False
        self._before: Registers | None = None
        self._prepare_processor()
        self.unconstructed = self._load()  # why a constructor did not finish
        self._state = self.system.state.copy()
        self._snapshot = [(region, self._content(region)) for region in self.memory.regions if region.access & WRITE]

    def run(self, function: int, call: TrialCall) -> Run:
        """`function` is an address in the stock library. Where it has a trampoline, that is called."""
        self.system.state = self._state.copy()
        self.work += _RUN_COST
        for region, content in self._snapshot:
            region.reset(content)
        try:
            for earlier in call.setup:
                self._call(earlier, (), GIVEN_BUDGET)
                self.stack.reset(self._painted)
            self._call(function, self._place(call), call.budget)
        except StoppedError as stop:
            return Run(stop.with_traceback(None), self._trace)
        return Run(None, self._trace)

    def aftermath(self) -> Aftermath:
        """Of the last run, which returned."""
        assert self._before is not None
        pages, end = self.stack.pages, self.top - 8 - self.stack.start
        page = next((at for at in range(0, end, PAGE) if pages[at : at + PAGE] != self._painted[:PAGE]), end)
        memory = {f"argument {n + 1}": region.pages[:] for n, region in sorted(self._buffers.items())}
        memory |= {"the heap": self.system.used(HEAP), "errno": self.memory.read(ERRNO, 8)}
        return Aftermath(self._before, self._registers(), pages[page:end].lstrip(self._painted[:1]), memory)

    def resolve(self, resolver: int) -> int | None:
        """What an IFUNC resolver chooses on this processor."""
        return None if self.run(resolver, TrialCall(())).stop else int(self._cpu.reg_read(GENERAL[RAX])) - self.base

    def ended_outside(self, run: Run) -> bool:
        """Whether it was an import or a callback that returned to the caller."""
        return len(run.trace) > 1 and self.import_at(run.trace[-2] & -_CELL) is not None

    def import_at(self, address: int) -> str | None:
        return self._import_names.get(address)

    def _prepare_processor(self) -> None:
        cpu = self._cpu
        self._fresh = cpu.context_save()
        cpu.hook_add(unicorn.UC_HOOK_BLOCK, self._on_block)
        cpu.hook_add(unicorn.UC_HOOK_INTR, self._on_trap)
        cpu.hook_add(unicorn.UC_HOOK_MEM_INVALID, self._on_fault)
        accesses = unicorn.UC_HOOK_MEM_READ | unicorn.UC_HOOK_MEM_WRITE
        cpu.hook_add(accesses, self._on_callers_frame, begin=self.top - 8, end=self.top + _WATCHED_ARGUMENTS - 1)
        if self._traces_accesses:
            cpu.hook_add(accesses, self._on_access)

    def _load(self) -> StoppedError | None:
        image, memory = self.library.image, self.memory
        glue = memory.map(C_LIBRARY, _IMPORTS - C_LIBRARY + _CELL * len(self._import_addresses), READ | EXECUTE)
        glue.reset(b"\xcc\xc3".ljust(_CELL, b"\xc3") * (len(glue.pages) // _CELL))
        for address, code in _OWN_CODE.items():
            memory.write(address, bytes.fromhex(code), READ)
        loader.map_segments(memory, image, self.base)
        first_stop = None
        try:
            pending = loader.relocate(memory, image, self.base, self._imported, _TLS_RESOLVER)
            constructors = loader.constructors(memory, image, self.base)[: self.library.most_constructors]
        except FaultError:
            raise CorruptError("its relocations or constructors lie outside its segments") from None
        for cell, function in (*pending, *((0, address) for address in constructors)):
            try:
                self._call(function - self.base, (), self.library.constructor_budget - self.work)
                if cell:
                    memory.set_word(cell, self._cpu.reg_read(GENERAL[RAX]), READ)
            except StoppedError as stop:
                first_stop = first_stop or stop
            self.constructed += not cell and not self.timeouts
        return first_stop

    def _imported(self, symbol: Symbol) -> int:
        lacking = "__gmon_start__", "_ITM_registerTMCloneTable", "_ITM_deregisterTMCloneTable"
        if symbol.name in (*lacking, RUN_WIPES, RUN_DESCRIPTORS):
            return 0  # weak symbols that an ordinary process lacks
        return self._import_addresses[symbol.name] + (_UNMAPPED if symbol.type == OBJECT else 0)

    def _content(self, region: Region) -> bytes:
        if region is self.stack:
            return self._painted
        return self.system.used(region.start) if region.start in self.system.heaps else region.pages[:].rstrip(b"\0")

    def _place(self, call: TrialCall) -> list[int]:
        """Each buffer has pages of its own, with nothing mapped around them."""
        sizes = {n: align_up(each.size, PAGE) for n, each in enumerate(call.arguments) if isinstance(each, Buffer)}
        for position, region in [*self._buffers.items()]:
            if sizes.get(position) != len(region.pages):
                self.memory.unmap(self._buffers.pop(position))
        values = []
        for position, argument in enumerate(call.arguments):
            if isinstance(argument, Buffer):
                address = _BUFFERS + position * _BUFFER_SPACING
                if position not in self._buffers:
                    self._buffers[position] = self.memory.map(address, argument.size)
                self._buffers[position].reset(argument.content(position, address))
                values.append(address)
            else:
                values.append(self._import_addresses[CALLBACK] if argument == "callback" else argument & WORD_MASK)
        return values

    def _call(self, function: int, arguments: Sequence[int], budget: int) -> None:
        cpu, shift = self._cpu, self.setting.shift
        general = {number: 0x1111_0000_0000_0101 * (number + 1) & WORD_MASK for number in range(16)}
        general |= {number: general[number] ^ shift * 0x1_0001_0001_0001 for number in (RBX, RBP, R11)}
        # al counts the vector arguments of a variadic function.
        general |= dict(zip(_ARGUMENTS, [*arguments, *[0] * 6], strict=False)) | {RAX: 8, RSP: self.top - 8}
        vectors = [(number + 1) * 0x0101_0101_0101_0101 << 64 | _ONE_AND_A_HALF for number in range(16)]
        cpu.context_restore(self._fresh)
        cpu.reg_write_batch(
            [*((GENERAL[n], value) for n, value in general.items()), *zip(_VECTORS, vectors, strict=True)]
        )
        on_stack = [self._return_address, *arguments[6:]]
        self.memory.write(self.top - 8, struct.pack(f"<{len(on_stack)}Q", *on_stack))
        self._before = Registers(tuple(general[n] for n in range(16)), tuple(vectors), ((0, 0),) * 8, 0, ())
        self._trace, self._budget, self._fault = array("q"), budget, None
        self._is_overrun = False
        self._entry, self.entry_rsp = self.base + function, None
        self._resume = self.base + self.library.trampolines.get(function, function)
        try:
            self._run_to_return()
        finally:
            self.work += budget - self._budget

    def _run_to_return(self) -> None:
        cpu = self._cpu
        while self._resume is not None:
            start, self._resume = self._resume, None
            try:
                cpu.emu_start(start, 0)
            except unicorn.UcError as error:
                if error.errno == unicorn.UC_ERR_INSN_INVALID:
                    raise UnmodelledError("uses an instruction that Unicorn lacks") from None
                if self._fault is not None and self.import_at((self._fault - _UNMAPPED) & -_CELL):
                    name = self.import_at((self._fault - _UNMAPPED) & -_CELL)
                    raise UnmodelledError(f"reads {name}, which is not modelled") from None
                raise FaultError(self._fault) from None
        if cpu.reg_read(x86.UC_X86_REG_RIP) != self._return_address + 1:
            raise FaultError(0)  # Unicorn stops by itself at address 0

    def _registers(self) -> Registers:
        cpu = self._cpu
        control, status, mxcsr = cpu.reg_read_batch((x86.UC_X86_REG_FPCW, x86.UC_X86_REG_FPSW, x86.UC_X86_REG_MXCSR))
        top = status >> 11 & 7
        return Registers(
            tuple(cpu.reg_read_batch(GENERAL)),
            tuple(cpu.reg_read_batch(_VECTORS)),
            tuple(cpu.reg_read(x86.UC_X86_REG_FP0 + (top + number) % 8) for number in range(8)),
            cpu.reg_read(x86.UC_X86_REG_EFLAGS),
            (control, top, mxcsr & _MXCSR_CONTROL),
        )

    def _on_block(self, cpu: Any, address: int, size: int, _: object) -> None:
        if address not in self.lines and not self._admit(address, size):
            return
        if address == self._entry:
            self._entry, self.entry_rsp = 0, cpu.reg_read(GENERAL[RSP])
        if self.setting.repaints and self._trace:
            self._repaint(self.lines.get(self._trace[-1]))
        self._trace.append(address)
        self._budget -= size + EVENT_COST
        if self._budget < 0:
            self.timeouts += 1
            raise TooLongError

    def _repaint(self, last: Instruction | None) -> None:
        if last and last.mnemonic.endswith("ret") and (rsp := self._cpu.reg_read(GENERAL[RSP])) in self.stack:
            size = min(_REPAINTED, rsp - self.stack.start)
            self.memory.fill(rsp - size, self.setting.paint, size)

    def _admit(self, address: int, size: int) -> bool:
        """Before a block first runs. False if it was given traps, and must be translated again."""
        self.work += _DECODING_COST
        last, modelled = read_line(self.memory.rest, address)
        if not modelled:
            self.lines[address] = last if address + size > last.address else None
            return True
        for found in modelled:
            self._modelled[found.address] = found
            self.memory.write(found.address, TRAP.ljust(found.size, b"\x90"), READ)
        self._cpu.ctl_remove_cache(address, last.address + last.size)
        self._resume = address
        self._cpu.emu_stop()
        return False

    def _on_access(self, cpu: Any, kind: int, address: int, size: int, value: int, _: object) -> None:
        if self.names_accesses:
            self._trace.append(~cpu.reg_read(x86.UC_X86_REG_RIP))
        self._trace.append(~(address & _TRACE_MASK))
        self._budget -= EVENT_COST

    def _on_callers_frame(self, cpu: Any, kind: int, address: int, size: int, value: int, _: object) -> None:
        """A call that comes to its arguments by way of the return address has run off the end of an array."""
        self._is_overrun |= address < self.top
        used = address + size - self.top
        if not self._is_overrun and used > self.arguments_used.size:
            self.arguments_used = ArgumentUse(used, self._trace[:])

    def _observe(self, *values: int) -> None:
        self._budget -= EVENT_COST * len(values)
        for value in values if self._traces_accesses else ():
            if self.names_accesses:
                self._trace.append(~(self._cpu.reg_read(x86.UC_X86_REG_RIP) - 1))
            self._trace.append(~(value & _TRACE_MASK))

    def _on_fault(self, cpu: Any, kind: int, address: int, *_: object) -> bool:
        self._fault = address if self._fault is None else self._fault
        return False

    def _on_trap(self, cpu: Any, number: int, _: object) -> None:
        address = cpu.reg_read(x86.UC_X86_REG_RIP) - 1
        if number != BREAKPOINT:
            raise FaultError
        self._budget -= _TRAP_COST
        if address == self._return_address:
            cpu.emu_stop()
        elif name := self.import_at(address):
            self._call_import(name)
        elif found := self._modelled.get(address):
            self.system.for_added_code = self._is_added(address)
            self._processor.perform(found)
        else:
            raise AbortedError

    def _is_added(self, address: int) -> bool:
        return self.library.added_code <= address - self.base < self.library.image.end

    def _call_import(self, name: str) -> None:
        *arguments, rsp = self._cpu.reg_read_batch([GENERAL[number] for number in (*_ARGUMENTS, RSP)])
        # The added code also calls imports on the library's behalf.
        self.system.for_added_code = name in self.library.added_imports and self._is_added(self.memory.word(rsp))
        result = 0
        if name == "pthread_once":
            if not any(self.memory.read(arguments[0], 4)):
                self.memory.write(arguments[0], b"\2")
                self._cpu.reg_write(x86.UC_X86_REG_RIP, _ONCE)
        elif name in self._models:
            result = self._models[name](*arguments)
        else:
            raise UnmodelledError(f"calls {name}, which is not modelled")
        leftovers = ((register, LEFT_BY_IMPORT) for register in (GENERAL[RDX], *_VECTORS[:2]))
        self._cpu.reg_write_batch([(GENERAL[RAX], result & WORD_MASK), *leftovers])
