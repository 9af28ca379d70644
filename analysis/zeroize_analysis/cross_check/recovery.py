"""Has angr recover all the control flow of a file. Importing this takes two seconds."""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from typing import Any

import angr
import iced_x86
from angr.analyses.cfg.cfg_fast import CFGFast
from angr.analyses.cfg.indirect_jump_resolvers import AMD64ElfGotResolver, JumpTableResolver, MemoryLoadResolver
from iced_x86 import OpKind, RegisterExt

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.unwind import UnwindTables

from .flow import ControlFlow, FlowBlock, LoaderSlot
from .stack import falls_through

# Left out is the one that propagates constants through the whole function at each call through a pointer.
_RESOLVERS = (AMD64ElfGotResolver, MemoryLoadResolver, JumpTableResolver)
_FOLLOWED = ("Ijk_Boring", "Ijk_Call", "Ijk_Ret")
_LONGEST_BLOCK = 400  # VEX's limit, in bytes
_LONGEST_INSTRUCTION = 15
_SLOT_RELOCATIONS = ("R_X86_64_JUMP_SLOT", "R_X86_64_GLOB_DAT")
# A nop of each length.
_NOPS = [
    bytes.fromhex(text)
    for text in ("", "90", "6690", "0f1f00", "0f1f4000", "0f1f440000", "660f1f440000", "0f1f8000000000")
]


def recover(
    project: Any,
    image: Image,
    frames: UnwindTables,
    starts: Collection[int],
    hints: Collection[int],
    regions: list[tuple[int, int]] | None,
) -> ControlFlow:
    """`hints` are other places that are known to be code. angr tries one only if nothing else has led there."""
    for address in filter(project.is_hooked, starts):  # angr puts a model of its own over each IFUNC resolver
        project.unhook(address)
    relative = (each for each in project.loader.main_object.relocs if type(each).__name__ == "R_X86_64_RELATIVE")
    pointers = {each.rebased_addr: each.value for each in relative if image.is_code(each.value)}
    labels = {target for target in pointers.values() if frames.at(target) and _is_within(target, regions)}
    recovery = project.analyses[_Recovery].prep(fail_fast=False)(starts, {*hints, *labels}, regions)
    graph, blocks = recovery.model.graph, dict[int, FlowBlock]()
    # Blocks overlap where a jump leads into the middle of one. The one that starts last is taken.
    for node in sorted(graph.nodes(), key=lambda node: node.addr):
        if not node.size or not image.is_code(node.addr):
            continue
        edges = graph.out_edges(node, data=True)
        targets = {to.addr for _, to, edge in edges if edge["jumpkind"] != "Ijk_FakeRet" and image.is_code(to.addr)}
        blocks |= dict.fromkeys(node.instruction_addrs, FlowBlock(node.addr + node.size, tuple(sorted(targets))))
    started = {node.addr for node in graph.nodes() if node.function_address == node.addr}
    return ControlFlow(
        engine=f"angr {angr.__version__}",
        blocks=blocks,
        slots=dict(_slots(project.loader.main_object, image)),
        pointers=pointers,
        unreached=tuple(sorted(started.intersection(hints).difference(starts))),
        stepped_over=len(recovery.blanked),
    )


def _is_within(address: int, regions: list[tuple[int, int]] | None) -> bool:
    if regions is None:
        return True
    index = bisect_left(regions, (address + 1, 0))
    return index > 0 and address < regions[index - 1][1]


class _Recovery(CFGFast):  # type: ignore[misc]
    """CFGFast without its guesses at where code may be, and able to go past what VEX cannot lift."""

    def __init__(self, starts: Collection[int], hints: Collection[int], regions: list[tuple[int, int]] | None) -> None:
        self._hints, self.blanked = hints, set[int]()
        super().__init__(
            function_starts=sorted(starts),
            regions=regions,
            symbols=regions is None,
            start_at_entry=False,
            function_prologues=False,
            force_smart_scan=False,
            data_references=False,
            exclude_sparse_regions=False,
            indirect_jump_resolvers=[resolver(self.project) for resolver in _RESOLVERS],
            indirect_calls_always_return=True,
            jumptable_resolver_resolves_calls=False,
        )

    def _pre_analysis(self) -> None:
        super()._pre_analysis()
        self._remaining_eh_frame_addrs = sorted(self._hints, reverse=True)

    def _post_analysis(self) -> None:
        """angr would now sort the blocks into functions, which takes a third of its time. Only the blocks are used."""
        self._lifter_deregister_readonly_regions()

    def _lift(self, address: int, *arguments: Any, **keywords: Any) -> Any:
        """angr would end the function at such an instruction, and take it never to return."""
        while True:
            block = super()._lift(address, *arguments, **keywords)
            lifted = block.vex_nostmt
            if lifted.jumpkind in _FOLLOWED:
                return block
            stop = address + lifted.size if lifted.jumpkind == "Ijk_NoDecode" else lifted.instruction_addresses[-1]
            if not self._blank(stop):
                return block
            self.project.factory.default_engine.clear_cache()

    def _blank(self, start: int) -> bool:
        """Puts nops, in angr's copy, over this instruction and the vector instructions after it in its block."""
        memory = self.project.loader.memory
        if start in self.blanked or start not in memory:
            return False
        for instruction in iced_x86.Decoder(64, memory.load(start, _LONGEST_BLOCK + _LONGEST_INSTRUCTION), ip=start):
            if not falls_through(instruction):
                break
            if instruction.ip == start or _is_vector(instruction):
                whole, rest = divmod(instruction.len, len(_NOPS[-1]))
                memory.store(instruction.ip, _NOPS[-1] * whole + _NOPS[rest])
                self.blanked.add(instruction.ip)
        return start in self.blanked


def _is_vector(instruction: iced_x86.Instruction) -> bool:
    registers = (n for n in range(instruction.op_count) if instruction.op_kind(n) == OpKind.REGISTER)
    return any(RegisterExt.is_vector_register(instruction.op_register(n)) for n in registers)


def _slots(loaded: Any, image: Image) -> Iterator[tuple[int, LoaderSlot]]:
    """angr itself takes any pointer to keep its first value, even one that the library overwrites."""
    for relocation in loaded.relocs:
        kind, cell, symbol = type(relocation).__name__, relocation.rebased_addr, relocation.symbol
        if kind not in _SLOT_RELOCATIONS and not image.is_constant(cell):
            continue
        target: int | str | None = None
        if kind == "R_X86_64_RELATIVE":
            target = relocation.value
        elif symbol and symbol.name and symbol.is_import:
            # angr's spelling loses each byte that is not UTF-8.
            target = image.symbols[image.relocations[cell].symbol].name if "\ufffd" in symbol.name else symbol.name
        elif symbol and symbol.name and symbol.subtype.name not in ("STT_GNU_IFUNC", "STT_LOOS"):
            target = symbol.rebased_addr + (0 if kind in _SLOT_RELOCATIONS else relocation.addend)
        yield cell, LoaderSlot(target, kind == "R_X86_64_JUMP_SLOT" and image.binds_lazily)
