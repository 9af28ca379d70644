"""Emits the routines that a release function jumps to before its first instruction. The logic is in runtime/pools.

A compiler that sees both a function and its caller may keep values in scratch registers across the call, and may leave
rsp unaligned. So each routine keeps every general register, aligns its own frame, and zeroes that frame as it ends.
"""

from collections.abc import Iterator

from zeroize_patches.release_specs import Release, ReleaseWipe, ReleaseWipes, Resize, Shrink

from . import embedded
from .abi import ARGUMENTS

_TARGET = "pools"
_SAVED = (*ARGUMENTS, "rax", "r10", "r11")
_VECTORS, _VECTOR_BYTES = 16, 16
_ALLOCATOR_BYTES = 48  # of struct inner_allocator
# An allocator's function may push the callee-saved registers, which can hold secrets, and so may one that it calls.
_CALLEES_PUSHES = 128
_LOAD_SIZE = {8: "movzx esi, byte ptr", 16: "movzx esi, word ptr", 32: "mov esi, dword ptr", 64: "mov rsi, qword ptr"}
_TRIM_SIZE = {8: "movzx esi, al", 16: "movzx esi, ax", 32: "mov esi, eax", 64: "mov rsi, rax"}


def _label(wipe: ReleaseWipe) -> str:
    return f"{type(wipe).__name__.lower()}_{wipe.site:x}"


def entrances(wipes: ReleaseWipes) -> dict[int, str]:
    """What a detour runs before the instruction at each site."""
    return {wipe.site: f"jmp @{_label(wipe)}\n{_label(wipe)}.real:" for wipe in wipes.all}


def routines(wipes: ReleaseWipes) -> Iterator[str]:
    yield from map(_release, wipes.releases)
    yield from map(_resize, wipes.resizes)
    yield from map(_shrink, wipes.shrinks)
    if wipes.all:
        yield f".embed {_TARGET}"


def most_stack(wipes: ReleaseWipes) -> int:
    """What they add to a call, with the saved rbp."""
    return max((8 + _stack_used(wipe) for wipe in wipes.all), default=0)


def _function(wipe: ReleaseWipe) -> str:
    """Of the C."""
    if isinstance(wipe, Resize):
        return f"wiping_{wipe.signature}"
    return "wipe_released" if isinstance(wipe, Release) else "wipe_lost_end"


def _vectors(wipe: ReleaseWipe) -> int:
    """The zeroing loop uses xmm0."""
    return _VECTORS if isinstance(wipe, Release) and wipe.saves_vectors else 1


def _frame(wipe: ReleaseWipe) -> int:
    return 8 * len(_SAVED) + _VECTOR_BYTES * _vectors(wipe)


def _stack_used(wipe: ReleaseWipe) -> int:
    """Below rbp, with a word for alignment."""
    pushed = _ALLOCATOR_BYTES if isinstance(wipe, Resize) else 0
    return _frame(wipe) + 8 + pushed + embedded.stack_taken(_TARGET, _function(wipe)) + _CALLEES_PUSHES


def _saved(register: str) -> str:
    return f"[rbp - {8 + 8 * _SAVED.index(register)}]"


def _argument(position: int) -> str:
    return _saved(ARGUMENTS[position - 1])


def _release(wipe: Release) -> str:
    name, block = _label(wipe), ARGUMENTS[wipe.argument - 1]
    if wipe.size_function is not None:
        passed = zip(ARGUMENTS, wipe.size_function_arguments, strict=False)
        size = ["xor esi, esi  ; sallocx takes flags"]
        size += [f"mov {register}, qword ptr {_argument(position)}" for register, position in passed]
        size += [f"call @{wipe.size_function:#x}", _TRIM_SIZE[wipe.size_bits]]
    elif wipe.size_argument is not None:
        size = [f"{_LOAD_SIZE[wipe.size_bits]} {_argument(wipe.size_argument)}"]
    else:
        size = [f"mov esi, {wipe.size}"]
    body = [
        *size,
        f"mov rdi, qword ptr {_argument(wipe.argument)}",
        f"mov edx, {wipe.keep}",
        f"call @{_function(wipe)}",
    ]
    return f"""
    .routine {name}
        test {block}, {block}
        je @{name}.real
        {_in_frame(wipe, body)}
        jmp @{name}.real
    """


def _resize(wipe: Resize) -> str:
    """The C gives the block to return, or null to let the function itself run."""
    name = _label(wipe)
    # struct inner_allocator, from its last word to its first
    traits = wipe.release_takes_size | (wipe.sizing == "classes") << 8
    functions = wipe.size_class, wipe.in_place, wipe.release, wipe.allocate, wipe.measure
    body = [f"push {traits}", *("push 0" if at is None else f"lea rax, [rip + @{at:#x}]\npush rax" for at in functions)]
    start = ""
    if wipe.signature == "arena_ralloc":
        start = f"test rsi, rsi\njne @{name}.real"  # a block that must lie in a given arena is left to the function
        body += ["mov rdi, rsp", "movzx esi, byte ptr [rbp + 16]"]  # in place of the thread and the arena
    else:
        body += ["mov rcx, rdx", "mov rdx, rsi", "mov rsi, rdi", "mov rdi, rsp"]
    body += [f"call @{_function(wipe)}", f"mov qword ptr {_saved('rax')}, rax"]
    return f"""
    .routine {name}
        {start}
        {_in_frame(wipe, body)}
        test rax, rax
        je @{name}.real
        ret
    """


def _shrink(wipe: Shrink) -> str:
    body = [f"lea r8, [rip + @{wipe.measure:#x}]", f"lea r9, [rip + @{wipe.size_class:#x}]", f"call @{_function(wipe)}"]
    return f".routine {_label(wipe)}\n{_in_frame(wipe, body)}\njmp @{_label(wipe)}.real"


def _in_frame(wipe: ReleaseWipe, body: list[str]) -> str:
    """`body` starts with the caller's registers and an aligned rsp."""
    places = [f"xmmword ptr [rbp - {8 * len(_SAVED) + _VECTOR_BYTES * (n + 1)}]" for n in range(_vectors(wipe))]
    return "\n".join(
        [
            "push rbp\n.cfa rsp, 16\n.saved rbp, -16\nmov rbp, rsp\n.cfa rbp, 16",
            *(f"push {register}" for register in _SAVED),
            f"lea rsp, [rbp - {_frame(wipe)}]\nand rsp, -16",
            *(f"movups {place}, xmm{number}" for number, place in enumerate(places)),
            *body,
            *(f"movups xmm{number}, {place}" for number, place in enumerate(places)),
            *(f"mov {register}, qword ptr {_saved(register)}" for register in _SAVED),
            "mov rsp, rbp",
            *["push 0"] * (_stack_used(wipe) // 8),
            "leave\n.cfa rsp, 8\n.same rbp",
            "mov qword ptr [rsp - 8], 0",
        ]
    )
