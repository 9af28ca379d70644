"""The added code as iced-x86 decodes it from the file, and its loops."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import iced_x86 as iced
from zeroize_analysis.elf.image import Image

from zeroize_rewrite._core.manifest import Manifest

_LONGEST_INSTRUCTION = 15
_REX2 = 0xD5
_MNEMONICS = {number: name.lower() for name, number in vars(iced.Mnemonic).items() if name.isupper()}
_ENCODINGS = {number: name for name, number in vars(iced.EncodingKind).items() if name.isupper()}
_BANKS = {
    iced.Register.RAX: "general",
    iced.Register.ZMM0: "vector",
    iced.Register.K0: "mask",
    iced.Register.ST0: "x87",
}
_HIGH_BYTES = (iced.Register.AH, iced.Register.CH, iced.Register.DH, iced.Register.BH)
_Node = TypeVar("_Node")
_ENDS = ("jmp", "ret", "ud2", "int3", "invalid")


class Reg(NamedTuple):
    bank: str  # "other" for one that the proof has no model of
    number: int
    size: int


class Number(NamedTuple):
    """`value`, plus `sign` times a constant in which the instances of a shape differ."""

    value: int
    parameter: str = ""
    sign: int = 1


class Place(NamedTuple):
    """An address in the library."""

    address: int


class Mem(NamedTuple):
    base: Reg | None
    index_register: Reg | None
    scale: int
    displacement: Number | Place
    size: int


Argument = Reg | Number | Place | Mem


class Decoded(NamedTuple):
    name: str
    operands: tuple[Argument, ...]
    encoding: str
    size: int

    @property
    def target(self) -> int | None:
        return self.operands[0].address if self.operands and isinstance(self.operands[0], Place) else None

    @property
    def falls_through(self) -> bool:
        return self.name not in _ENDS


class Cycle(NamedTuple):
    """A loop, known by an instruction through which each of its rounds passes."""

    header: int
    body: frozenset[int]


def _register(number: Any) -> Reg:
    full = iced.RegisterExt.full_register(number)
    bank = "other" if number in _HIGH_BYTES else _BANKS.get(iced.RegisterExt.base(full), "other")
    return Reg(bank, iced.RegisterExt.number(full), iced.RegisterExt.size(number))


_REGISTERS = {number: _register(number) for name, number in vars(iced.Register).items() if name.isupper() and number}


def _signed(value: int) -> int:
    return value - (1 << 64) if value >> 63 else value


def _operand(found: iced.Instruction, position: int) -> Argument:
    kind = found.op_kind(position)
    if kind == iced.OpKind.REGISTER:
        return _REGISTERS[found.op_register(position)]
    if kind == iced.OpKind.NEAR_BRANCH64:
        return Place(found.near_branch_target)
    if iced.OpKind.IMMEDIATE8 <= kind <= iced.OpKind.IMMEDIATE32TO64:
        return Number(_signed(found.immediate(position)))
    if kind != iced.OpKind.MEMORY or found.segment_prefix in (iced.Register.FS, iced.Register.GS):
        return Reg("other", kind, found.segment_prefix)
    size = iced.MemorySizeExt.size(found.memory_size)
    if found.is_ip_rel_memory_operand:
        return Mem(None, None, 1, Place(found.ip_rel_memory_address), size)
    base, index = _REGISTERS.get(found.memory_base), _REGISTERS.get(found.memory_index)
    return Mem(base, index, found.memory_index_scale, Number(_signed(found.memory_displacement)), size)


def _decoded(found: iced.Instruction) -> Decoded:
    name = _MNEMONICS[found.mnemonic]
    name = f"lock {name}" if found.has_lock_prefix else name
    if found.op_mask or found.has_rep_prefix or found.has_repne_prefix:
        name = f"prefixed {name}"
    operands = tuple([_operand(found, position) for position in range(found.op_count)])
    return Decoded(name, operands, _ENCODINGS[found.encoding], found.len)


def _extended_xor(content: bytes) -> Decoded:
    """iced-x86 knows no APX. This reads the one form that clears r16 to r31: REX2, `xor`, and a register twice."""
    _, prefix, opcode, modrm = content.ljust(4, b"\0")
    first = modrm & 7 | (prefix & 1) << 3 | prefix & 16
    second = modrm >> 3 & 7 | (prefix & 4) << 1 | (prefix & 64) >> 2
    if prefix & 128 or opcode != 0x31 or modrm < 0xC0 or first != second or first < 16:
        return Decoded("invalid", (), "LEGACY", 1)
    return Decoded("xor", (Reg("extended", first - 16, 8),) * 2, "LEGACY", 4)


def cycles(graph: Mapping[_Node, Collection[_Node]]) -> list[set[_Node]]:
    """The largest sets in which each node leads to each, itself included."""
    import networkx  # it takes a quarter of a second

    parts = networkx.strongly_connected_components(networkx.DiGraph({at: [*to] for at, to in graph.items()}))
    return [part for part in parts if len(part) > 1 or any(at in graph.get(at, ()) for at in part)]


class AddedCode:
    def __init__(self, image: Image, start: int, manifest: Manifest | None = None) -> None:
        # A function whose first instructions were moved is still known by its own address.
        self._bodies = manifest.bodies if manifest else {}
        self.inside_test = start + manifest.partial.test if manifest and manifest.partial else None
        places = manifest.bookkeeping._asdict() if manifest and manifest.bookkeeping else {}
        self.bookkeeping = {name: start + offset for name, offset in places.items()}
        segment = image.load_at(start)
        self.image, self.start = image, start
        self._bytes = image.read(start, segment.address + segment.file_size - start) if segment else b""
        self.end = start + len(self._bytes)
        self._decoder = iced.Decoder(64, self._bytes)
        self._decoded: dict[int, Decoded] = {}
        self._by_content: dict[bytes, Decoded] = {}
        self._searched: set[int] = set()
        self._cycles: dict[int, Cycle] = {}

    def __contains__(self, address: int) -> bool:
        return self.start <= address < self.end

    def at(self, address: int) -> Decoded:
        if known := self._decoded.get(address):
            return known
        offset = address - self.start
        self._decoder.position, self._decoder.ip = offset, address
        found = self._decoder.decode()
        content = self._bytes[offset : offset + found.len]
        if content[0] == _REX2:
            decoded = _extended_xor(self._bytes[offset : offset + 4])
        elif found.is_ip_rel_memory_operand or found.near_branch_target or found.is_invalid:
            decoded = _decoded(found)
            decoded = decoded._replace(operands=tuple(map(self._past_body, decoded.operands)))
        else:
            decoded = self._by_content.get(content) or self._by_content.setdefault(content, _decoded(found))
        self._decoded[address] = decoded
        return decoded

    def _past_body(self, operand: Argument) -> Argument:
        if isinstance(operand, Mem) and isinstance(operand.displacement, Place):
            address = operand.displacement.address
            return operand._replace(displacement=Place(self._bodies.get(address, address)))
        return Place(self._bodies.get(operand.address, operand.address)) if isinstance(operand, Place) else operand

    def text(self, address: int) -> str:
        content = self._bytes[address - self.start : address - self.start + _LONGEST_INSTRUCTION]
        return f"`{iced.Decoder(64, content, ip=address).decode():ix}` at {address:#x}"

    def successors(self, address: int) -> Iterator[int]:
        """In the added code, stepping over calls."""
        found = self.at(address)
        if found.falls_through and address + found.size in self:
            yield address + found.size
        if found.name != "call" and found.target is not None and found.target in self:
            yield found.target

    def reached_from(self, start: int, known: Collection[int] = ()) -> dict[int, set[int]]:
        """Each instruction that is not `known`, with its successors."""
        graph, pending = dict[int, set[int]](), [start]
        while pending:
            if (address := pending.pop()) not in graph and address not in known:
                graph[address] = {*self.successors(address)}
                pending += graph[address]
        return graph

    def cycle_at(self, address: int) -> Cycle | None:
        if address not in self._searched:
            self._search(address)
        return self._cycles.get(address)

    def _search(self, start: int) -> None:
        """A loop within a loop gets no header, so a path that goes round it runs into the limit on steps."""
        graph = self.reached_from(start, self._searched)
        self._searched.update(graph)
        for body in cycles(graph):
            for header in sorted(body):
                if not cycles({address: graph[address] for address in body - {header}}):
                    self._cycles[header] = Cycle(header, frozenset(body))
                    break
