"""A shared library or a program as the loader sees it: by its program headers, with every table bounds-checked."""

from functools import cached_property

from zeroize_analysis.errors import CorruptError, UnsupportedError

from .file import ElfFile
from .structures import (
    DT,
    ELF_MAGIC,
    EM_X86_64,
    ET_REL,
    EXECUTE,
    FUNC,
    HEADER,
    IFUNC,
    NOTYPE,
    PT,
    RELA,
    SHT,
    SLOT_TYPES,
    SYMBOL,
    WORD,
    WRITE,
    R,
    Relocation,
    Section,
    Segment,
    Symbol,
    decode_name,
    identify,
    read_symbol,
    string_at,
)

# The added code reaches the library's by 32-bit displacements.
MAX_SPAN = 1 << 30
_DF_TEXTREL = 4
_POINTER_SECTIONS = (".got", ".init_array", ".fini_array")
_LISTINGS = ("__patchable_function_entries", "__mcount_loc")
_MACHINES = {3: "32-bit x86", 20: "PowerPC", 21: "PowerPC", 22: "s390", 40: "Arm", 183: "AArch64", 243: "RISC-V"}


class Image(ElfFile):
    """A whole file that can be rewritten. Any other is refused."""

    data: bytes

    def __init__(self, data: bytes) -> None:
        _check_kind(data)
        super().__init__(data)
        self._check_segments()
        self.start = self.loads[0].address
        self.end = self.loads[-1].address + self.loads[-1].size
        self._check_sections()
        self._check_dynamic()
        self.is_static = self.is_program and self.segment(PT.INTERP) is None
        self.relocations = self._read_relocations()
        self.symbols = self._read_symbols() if self.dynamic else [Symbol("", 0, 0, NOTYPE, False, 0)]

    def is_code(self, address: int) -> bool:
        for start, end in self.code_ranges:  # noqa: SIM110 (three times as fast as `any`)
            if start <= address < end:
                return True
        return False

    def is_constant(self, address: int) -> bool:
        """Whether the program cannot write there once relocation is done."""
        segment, relro = self.load_at(address), self._relro
        in_relro = relro is not None and 0 <= address - relro.address < relro.size
        return in_relro or (segment is not None and not segment.flags & WRITE)

    def is_slot(self, cell: int) -> bool:
        """Whether a cell belongs to the GOT, which only the loader writes."""
        relocation = self.relocations.get(cell)
        if relocation is None or relocation.record is None:
            return False
        of_plt = 0 <= relocation.record - self.tags.get(DT.JMPREL, 0) < self.tags.get(DT.PLTRELSZ, 0)
        return of_plt or relocation.type in SLOT_TYPES

    def resolver_at(self, cell: int) -> int | None:
        """The IFUNC resolver in this file whose choice relocation puts in `cell`, if there is one."""
        relocation = self.relocations.get(cell)
        if relocation is None:
            return None
        if relocation.type == R.IRELATIVE:
            return relocation.addend
        symbol = self.symbols[relocation.symbol]
        return symbol.value if symbol.defined and symbol.type == IFUNC else None

    def is_listing(self, cell: int) -> bool:
        """Whether a pointer only tells a tracer where it may patch the code, so that nothing calls through it."""
        return any(0 <= cell - section.address < section.size for section in self._listings)

    def pointer_at(self, cell: int) -> int | None:
        """The address in this file that relocation puts in `cell`, if it puts one."""
        relocation = self.relocations.get(cell)
        if relocation and relocation.type == R.RELATIVE:
            return relocation.addend
        if relocation and relocation.type in (R.DIRECT, *SLOT_TYPES):
            symbol = self.symbols[relocation.symbol]
            # The psABI gives a slot no addend, so `ld -z mark-plt` keeps a number of its own there.
            addend = relocation.addend if relocation.type == R.DIRECT else 0
            return symbol.value + addend if symbol.defined and symbol.type != IFUNC else None
        return None

    def section_name_at(self, address: int) -> str:
        for name, section in zip(self.section_names, self.sections, strict=True):
            if section.address and 0 <= address - section.address < section.size and section.type != SHT.NOBITS:
                return name
        return ""

    @cached_property
    def _listings(self) -> list[Section]:
        return [section for name, section in zip(self.section_names, self.sections, strict=True) if name in _LISTINGS]

    @cached_property
    def _relro(self) -> Segment | None:
        return self.segment(PT.RELRO)

    @cached_property
    def code_ranges(self) -> list[tuple[int, int]]:
        """Executable bytes. Old linkers put .rodata in the code segment; only sections tell the two apart."""
        loads = [(s.address, s.address + s.file_size) for s in self.loads if s.flags & EXECUTE]
        sections = [(s.address, s.address + s.size) for s in self.sections if s.flags & 6 == 6]
        inside = [(start, end) for start, end in sections if any(a <= start and end <= b for a, b in loads)]
        return inside or loads

    @cached_property
    def payload(self) -> bytes:
        """What was appended to the file, past all that its headers describe. Zeros alone are padding."""
        rest = self.data[self.file_end :]
        return rest if rest.strip(b"\0") else b""

    @cached_property
    def exports(self) -> list[tuple[int, Symbol]]:
        """Exported code, by symbol index. Assemblers leave the type out, so the address decides."""
        return [
            (index, symbol)
            for index, symbol in enumerate(self.symbols)
            if symbol.defined and symbol.is_global and symbol.type in (FUNC, IFUNC, NOTYPE)
            if self.is_code(symbol.value)
        ]

    @cached_property
    def local_symbols(self) -> list[Symbol]:
        """The static symbol table, where the file is not stripped."""
        table = next((section for section in self.sections if section.type == SHT.SYMTAB), None)
        if table is None:
            return []
        names = self.section_bytes(self.sections[table.link])
        rows = self._rows(SYMBOL, table.offset, table.size // SYMBOL.size, "the symbol table")
        return [read_symbol(names, row) for row in rows]

    def _check_segments(self) -> None:
        if not self.loads or self.loads[0].offset or self.loads[0].address % 4096:
            raise CorruptError("no segment maps the ELF header")
        end = 0
        for segment in self.segments:
            if segment.file_size and segment.offset + segment.file_size > len(self.data):
                raise CorruptError(f"the file ends inside the segment at {segment.address:#x}")
            if segment.align & (segment.align - 1) or segment.align > MAX_SPAN:
                raise CorruptError(f"the segment at {segment.address:#x} has an impossible alignment")
            if segment.type == PT.LOAD:
                skewed = (segment.address - segment.offset) % 4096
                if segment.address < end or segment.file_size > segment.size or skewed:
                    raise CorruptError(f"the segment at {segment.address:#x} cannot be mapped")
                end = segment.address + segment.size
        if end - self.loads[0].address > MAX_SPAN:
            raise UnsupportedError("it takes more than 1 GiB of address space, which is the limit")

    def _check_sections(self) -> None:
        for index, section in enumerate(self.sections):
            outside = section.type != SHT.NOBITS and section.offset + section.size > len(self.data)
            odd = section.align & (section.align - 1) or section.align > MAX_SPAN
            if outside or odd:
                raise CorruptError(f"section {index} lies outside the file or is malformed")

    def _check_dynamic(self) -> None:
        segment = self.segment(PT.DYNAMIC)
        if segment is None and self.is_fixed:
            if not any(load.flags & EXECUTE and load.file_size for load in self.loads):
                raise UnsupportedError("it is a separate debug file; give the program itself")
            return
        if segment is None:
            raise UnsupportedError("it has no dynamic section, so it is not a shared library; give the .so file")
        if not segment.file_size:
            raise UnsupportedError("it is a separate debug file; give the library itself")
        tags = self.tags
        if DT.TEXTREL in tags or tags.get(DT.FLAGS, 0) & _DF_TEXTREL:
            raise UnsupportedError("its code is relocated at load (TEXTREL); ask the vendor for a -fPIC build")
        if DT.REL in tags:
            raise CorruptError("REL relocations, which x86-64 does not use")
        if not {DT.STRTAB, DT.STRSZ, DT.SYMTAB} <= tags.keys() or not {DT.HASH, DT.GNU_HASH} & tags.keys():
            raise CorruptError("the dynamic section names no symbol table")

    def _read_relocations(self) -> dict[int, Relocation]:
        found = self._linked_pointers() if self.is_fixed else {}
        tables = self.relocation_tables()
        if not self.dynamic:  # the C library's start-up code fills the slots of its IFUNCs
            tables = [(s.address, s.size) for s in self.sections if s.type == SHT.RELA and s.address]
        for table, size in tables:
            count = size // RELA.size
            for index, (cell, kind, symbol, addend) in enumerate(RELA.iter_unpack(self.read(table, count * RELA.size))):
                if kind != R.NONE:
                    found[cell] = Relocation(kind, symbol, addend, table + index * RELA.size)
        cell = 0
        for (word,) in WORD.iter_unpack(self.read(self.tags.get(DT.RELR, 0), self.tags.get(DT.RELRSZ, 0) // 8 * 8)):
            if word & 1:
                cells, cell = [cell + 8 * bit for bit in range(63) if word >> bit + 1 & 1], cell + 63 * 8
            else:
                cells, cell = [word], word + 8
            found.update({at: Relocation(R.RELATIVE, 0, self.unpack("<q", at)[0], None) for at in cells})
        for cell in found:
            segment = self.load_at(cell)
            if segment is None or not segment.flags & WRITE:
                raise CorruptError(f"a relocation at {cell:#x} is not in writable memory")
        return found

    def _linked_pointers(self) -> dict[int, Relocation]:
        """At a fixed address the linker has filled the GOT and the constructors' lists. They count as relocated."""
        found = {}
        for name, section in zip(self.section_names, self.sections, strict=True):
            words = self.read(section.address, section.size // 8 * 8) if name in _POINTER_SECTIONS else b""
            for index, (word,) in enumerate(WORD.iter_unpack(words)):
                if self.load_at(word):
                    found[section.address + 8 * index] = Relocation(R.RELATIVE, 0, word, None)
        return found

    def _read_symbols(self) -> list[Symbol]:
        count = self.symbol_count()
        rows = list(SYMBOL.iter_unpack(self.read(self.tags[DT.SYMTAB], count * SYMBOL.size)))
        if any(relocation.symbol >= count for relocation in self.relocations.values()):
            raise CorruptError("a relocation names a symbol that does not exist")
        versions = self.unpack(f"<{count}H", self.tags[DT.VERSYM]) if DT.VERSYM in self.tags else (0,) * count
        hidden, at = {}, self.tags.get(DT.VERDEF)
        while at:
            _, _, index, _, _, names, step = self.unpack("<HHHHIII", at)
            hidden[index | 0x8000] = decode_name(string_at(self.strings, self.unpack("<I", at + names)[0]))
            at = at + step if step else None
        return [
            read_symbol(self.strings, row, hidden.get(version, "")) for row, version in zip(rows, versions, strict=True)
        ]


def _check_kind(data: bytes) -> None:
    if data.startswith((b"!<arch>", b"!<thin>")):
        if data[8:21] == b"debian-binary":
            raise UnsupportedError("it is a Debian package, where a library or a program is needed")
        raise UnsupportedError(
            "it is a static archive, whose code is not linked yet; link your program or library, then harden that"
        )
    if not data.startswith(ELF_MAGIC):
        if b"\0" not in data[:4096] and any(word in data[:4096] for word in (b"GROUP", b"INPUT")):
            raise UnsupportedError("it is a linker script; give the library that it names")
        raise UnsupportedError("it is not an ELF file; give an x86-64 Linux shared library or program")
    if len(data) < HEADER.size or (identity := identify(data)) is None:
        raise CorruptError("the file ends inside its header")
    _, kind, machine, is_x86_64 = identity
    if not is_x86_64:
        name = _MACHINES.get(machine, "x32" if machine == EM_X86_64 else f"machine {machine}")
        raise UnsupportedError(f"it is built for another architecture ({name}); only x86-64 is supported")
    if kind == ET_REL:
        raise UnsupportedError("it is an object file; link your program or library, then harden that")
    if not identity.is_program_or_library:
        raise UnsupportedError("it is neither a program nor a library; for a core file, see `zeroize-rewrite search`")
