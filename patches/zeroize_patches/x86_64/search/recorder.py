"""Notes the call stack of each allocation and each free, and leaves the program's residue where it is.

The allocator's functions jump here first. So that no residue is hidden or moved, this code uses no stack, no vector
register and no heap, and restores every register but rcx and r11, which any system call overwrites too. For a call
that allocates, it exchanges the return address for a stub, in order to see the result.
"""

from typing import Literal

from zeroize_patches.x86_64.assembler import Assembly

from . import layout
from .layout import FrameBase, RecorderField

AllocatorRole = Literal["free", "malloc", "calloc", "memalign", "posix_memalign", "realloc"]

_KEPT = ("rax", "rdx", "rsi", "rdi", "r8", "r9", "r10")
_BLOCK_ALIGNMENT_BITS = 4
_BLOCK_SIZE, _BLOCK_ALLOCATED, _BLOCK_FREED, _BLOCK_SERIAL = 8, 16, 20, 24
_RULE_END, _RULE_RBP, _RULE_BASE = 8, 12, 14
_MULTIPLIER = "qword ptr [rip + @multiplier]"


def _field(field: int) -> str:
    return f"qword ptr [r11 + {field:d}]"


_SAVE = "\n".join(f"mov {_field(RecorderField.SAVED + 8 * n)}, {register}" for n, register in enumerate(_KEPT))
# A register may hold part of a key, of which no copy may stay behind here.
_RESTORE = "\n".join(
    f"mov {register}, {_field(RecorderField.SAVED + 8 * n)}\nmov {_field(RecorderField.SAVED + 8 * n)}, 0"
    for n, register in enumerate(_KEPT)
)
# What each kind of function is told: the size, the block that it gives up, and where it puts its result if not in rax.
_ARGUMENTS: dict[AllocatorRole, tuple[str, str, str]] = {
    "free": ("0", "rdi", "0"),
    "malloc": ("rdi", "0", "0"),
    "calloc": ("rsi", "0", "0"),
    "memalign": ("rsi", "0", "0"),
    "posix_memalign": ("rdx", "0", "rdi"),
    "realloc": ("rsi", "rdi", "0"),
}


def assemble() -> Assembly:
    """Each role is a label, to be entered as the function is, with the address at which that goes on in rcx."""
    assembly = Assembly()
    for role in _ARGUMENTS:
        assembly.add(_entry(role))
    assembly.add(_walk() + _intern() + _record_free() + _returned() + _stamp())
    assembly.add(f"""
    multiplier:
        .constant {layout.MULTIPLIER.to_bytes(8, "little").hex()}
        .align {layout.RETURN_STUB_SIZE}
    .routine return_stubs
    """)
    for index in range(layout.WORKSPACES):
        assembly.add(f"lea r11, [rip + @workspace.{index}]\njmp @returned\n.align {layout.RETURN_STUB_SIZE}")
    return assembly


def link(assembly: Assembly) -> bytes:
    """The code for the start of the area, wherever that is."""
    tables = {
        "workspaces_end": layout.WORKSPACES_END,
        "serial": layout.SERIAL,
        "rules": layout.RULES_AT,
        "stacks": layout.STACKS_AT,
        "blocks": layout.BLOCKS_AT,
        "stamps": layout.STAMPS_AT,
    }
    tables |= {f"workspace.{n}": layout.WORKSPACES_AT + n * layout.WORKSPACE_SIZE for n in range(layout.WORKSPACES)}
    return assembly.link(0, tables)


def thunk(entry: int) -> bytes:
    """Goes to `entry`, which comes back to the bytes that follow these."""
    assembly = Assembly()
    assembly.add(f"""
    .routine thunk
        lea rcx, [rip + @resume]
        jmp qword ptr [rip + @entry]
    entry:
        .constant {entry.to_bytes(8, "little").hex()}
    resume:
    """)
    return assembly.link(0, {})


def _entry(role: AllocatorRole) -> str:
    size, old_block, result_cell = _ARGUMENTS[role]
    return f"""
    .routine {role}
        lea r11, [rip + @workspace.0]
    {role}.claim:
        cmp r11, qword ptr [rip + @workspaces_end]
        jae @resume                     ; none is free, or the recorder is off
        lock bts dword ptr [r11], 0
        jae @{role}.claimed
        add r11, {layout.WORKSPACE_SIZE}
        jmp @{role}.claim
    {role}.claimed:
        mov {_field(RecorderField.RESUME)}, rcx
        {_SAVE}
        {"imul rsi, rdi" if role == "calloc" else ""}
        mov {_field(RecorderField.SIZE)}, {size}
        mov {_field(RecorderField.OLD_BLOCK)}, {old_block}
        mov {_field(RecorderField.RESULT_CELL)}, {result_cell}
        {"xor eax, eax" if role == "free" else "mov rax, qword ptr [rsp]"}
        mov {_field(RecorderField.RETURN)}, rax
        or rax, rdi
        je @leave                       ; free(NULL)
        jmp @walk
    """


def _walk() -> str:
    """Lists the return addresses; leaves their count in r8 and their hash in r9. A fault goes on at `intern`."""
    return f"""
    .routine walk
        lea rsi, [rsp + 8]              ; rsi and rdi stand for rsp and rbp, frame by frame
        mov rdi, rbp
        xor r8d, r8d
        xor r9d, r9d
    walk.frame:
        mov rax, qword ptr [rsi - 8]
        test rax, rax
        je @intern
        mov qword ptr [r11 + r8*8 + {RecorderField.FRAMES:d}], rax
        inc r8
        add r9, rax
        rol r9, 29
        imul r9, {_MULTIPLIER}
    walk.look_up:
        mov rdx, rax
        imul rdx, {_MULTIPLIER}
        shr rdx, {64 - layout.RULE_BITS}
    walk.slot:
        imul rcx, rdx, {layout.RULE.size}
        lea r10, [rip + @rules]
        add r10, rcx
        cmp qword ptr [r10], rax
        je @walk.step
        inc edx
        and edx, {(1 << layout.RULE_BITS) - 1}
        cmp qword ptr [r10], 0
        jne @walk.slot
    walk.ask:
        int3                            ; the tracer adds the rule for rax, and goes back to walk.look_up
        jmp @intern
    walk.step:
        cmp r8, {layout.DEPTH}
        je @intern
        cmp byte ptr [r10 + {_RULE_BASE}], {FrameBase.RSP:d}
        jb @intern
        cmova rsi, rdi
        movsxd rcx, dword ptr [r10 + {_RULE_END}]
        add rsi, rcx
        movsx rcx, word ptr [r10 + {_RULE_RBP}]
        test rcx, rcx
        je @walk.frame
        mov rdi, qword ptr [rsi + rcx]
        jmp @walk.frame
    """


def _intern() -> str:
    """Gives the stack an id, in edx."""
    return f"""
    .routine intern
        or r9, 1                        ; zero marks a free row
        mov rdx, r9
        shr rdx, {64 - layout.STACK_BITS}
        mov r10d, {layout.STACK_PROBES}
    intern.slot:
        inc edx
        imul rcx, rdx, {layout.STACK.size}
        lea rdi, [rip + @stacks]
        add rdi, rcx
        cmp qword ptr [rdi], r9
        je @record_free
        xor eax, eax
        lock cmpxchg qword ptr [rdi], r9
        je @intern.copy
        dec r10d
        jne @intern.slot
        xor edx, edx
        jmp @record_free
    intern.copy:
        test r8, r8
        je @record_free
        mov rax, qword ptr [r11 + r8*8 + {RecorderField.FRAMES - 8}]
        mov qword ptr [rdi + r8*8], rax
        dec r8
        jmp @intern.copy
    """


def _row(address: str, table: str, bits: int, unit_bits: int, row_size: int) -> str:
    """The table's row for an address, in r10."""
    return f"""
        .scratch rcx, r10
        mov r10, {address}
        shr r10, {layout.REGION_BITS}
        imul r10, {_MULTIPLIER}
        shr r10, {64 - bits}
        mov rcx, {address}
        shr rcx, {unit_bits}
        add rcx, r10
        and ecx, {(1 << bits) - 1}
        imul rcx, rcx, {row_size}
        lea r10, [rip + @{table}]
        add r10, rcx
        .end_scratch
    """


def _block_row(address: str) -> str:
    return _row(address, "blocks", layout.BLOCK_BITS, _BLOCK_ALIGNMENT_BITS, layout.BLOCK.size)


def _record_free() -> str:
    """Marks the old block as freed before the allocator can give it to another thread."""
    return f"""
    .routine record_free
        mov {_field(RecorderField.STACK_ID)}, rdx
        mov {_field(RecorderField.OLD_END)}, 0
        mov rsi, {_field(RecorderField.OLD_BLOCK)}
        test rsi, rsi
        je @record_free.done
        {_block_row("rsi")}
        cmp qword ptr [r10], rsi
        jne @record_free.done
        cmp dword ptr [r10 + {_BLOCK_FREED}], 0
        jne @record_free.done           ; the allocator has called itself, and the outer call counts
        mov eax, dword ptr [r10 + {_BLOCK_ALLOCATED}]
        shl rax, {layout.ID_BITS}
        or rax, rdx
        mov {_field(RecorderField.OLD_OWNERS)}, rax
        bts edx, {layout.FREED.bit_length() - 1}
        mov dword ptr [r10 + {_BLOCK_FREED}], edx
        mov eax, {layout.MOST_STAMPED}
        cmp rax, qword ptr [r10 + {_BLOCK_SIZE}]
        cmova rax, qword ptr [r10 + {_BLOCK_SIZE}]
        add rax, rsi
        mov {_field(RecorderField.OLD_END)}, rax
    record_free.done:
        cmp {_field(RecorderField.RETURN)}, 0
        je @stamp
        lea rax, [rip + @workspace.0]
        mov rcx, r11
        sub rcx, rax
        shr rcx, {(layout.WORKSPACE_SIZE // layout.RETURN_STUB_SIZE).bit_length() - 1}
        lea rax, [rip + @return_stubs]
        add rax, rcx
        mov qword ptr [rsp], rax
        {_RESTORE}
        jmp {_field(RecorderField.RESUME)}  ; the workspace stays claimed until the function returns
    """


def _returned() -> str:
    """Notes the new block. Only now is it known whether realloc has given up the old one."""
    return f"""
    .routine returned
        {_SAVE}
        mov rcx, {_field(RecorderField.RETURN)}
        mov {_field(RecorderField.RESUME)}, rcx
        cmp qword ptr [rip + @workspaces_end], 0
        je @leave
        mov rcx, {_field(RecorderField.RESULT_CELL)}
        test rcx, rcx
        je @returned.result
        test eax, eax
        jne @leave
        mov rax, qword ptr [rcx]
    returned.result:
        mov rsi, {_field(RecorderField.OLD_BLOCK)}
        mov rdi, {_field(RecorderField.SIZE)}
        test rax, rax
        je @returned.null
        {_block_row("rax")}
        mov qword ptr [r10], rax
        mov qword ptr [r10 + {_BLOCK_SIZE}], rdi
        mov rdx, {_field(RecorderField.STACK_ID)}
        mov qword ptr [r10 + {_BLOCK_ALLOCATED}], rdx       ; and not freed
        mov edx, 1
        lock xadd qword ptr [rip + @serial], rdx
        mov qword ptr [r10 + {_BLOCK_SERIAL}], rdx
        cmp rax, rsi
        je @leave
        jmp @stamp
    returned.null:
        test rdi, rdi
        je @stamp                       ; realloc to no size frees
        {_block_row("rsi")}
        cmp qword ptr [r10], rsi
        jne @leave
        mov dword ptr [r10 + {_BLOCK_FREED}], 0             ; realloc has failed, and the old block stays in use
        jmp @leave
    """


def _stamp() -> str:
    """Stamps the words of the old block from rsi on. No word of it is loaded as it is. A fault goes on at `leave`."""
    return f"""
    .routine stamp
        cmp rsi, {_field(RecorderField.OLD_END)}
        jae @leave
        mov rax, rsi
        imul rax, {_MULTIPLIER}
        xor rax, qword ptr [rsi]
        imul rax, {_MULTIPLIER}
        shr rax, {layout.STAMP_HASH_SHIFT}
        {_row("rsi", "stamps", layout.STAMP_BITS, layout.STAMP_SIZE.bit_length() - 1, layout.STAMP_SIZE)}
        add rsi, {layout.STAMP_SIZE}
        mov rdx, qword ptr [r10]
        shr rdx, {layout.STAMP_HASH_SHIFT}
        cmp rdx, rax
        je @stamp
        shl rax, {layout.STAMP_HASH_SHIFT}
        or rax, {_field(RecorderField.OLD_OWNERS)}
        mov qword ptr [r10], rax
        jmp @stamp

    .routine leave
        {_RESTORE}
        mov rcx, {_field(RecorderField.RESUME)}
        mov dword ptr [r11], 0
    resume:
        jmp rcx
    """
