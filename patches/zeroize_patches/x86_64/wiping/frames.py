"""The tracked frame, which holds how deep its call may have gone, and the hints by which a mark finds it.

    rbp + 8    return address
    rbp        the caller's rbp
    rbp - 8    FLOOR      the lowest address that the call will wipe
    rbp - 16   SEAL       minus the sum of FLOOR and rbp; other data almost never has that sum
    rbp - 24   CANARY      a constant, which data that grows from below must cross to reach the other two
    rbp - 32   PREVIOUS   the hint that this call replaced
    rbp - 40   SHARED     the lowest address for which it did
    rbp - 48   FORWARDS   for a forwarding frame, one more than the bytes of arguments that it copied; else zero

A hint is the rbp of the innermost tracked frame for 2 KiB of stack. The table has a word for each such granule of a
128 MiB window, so a hint within REACH of an address was written for that very granule. A call writes the hints for
all that it reserves before it uses that stack, and so it never follows one that an earlier call left.
"""

from zeroize_patches.x86_64.memory import HINT_BITS
from zeroize_patches.x86_64.system import saving

FRAME = ".cfa rbp, 16\n.saved rbp, -16"
FLOOR, SEAL, CANARY, PREVIOUS, SHARED, FORWARDS = 8, 16, 24, 32, 40, 48
SIZE = 48
CANARY_VALUE = -0x3D71A94B
# Smaller than the tripwire, so the granule that holds a floor holds nothing of the stack below.
GRANULE = 2048
REACH = GRANULE << HINT_BITS - 1
_HIDING_BITS = 16  # at the top of a hint; they count the frameless calls that have hidden it


def index(target: str, address: str) -> str:
    """The granule of `address` in the table. Both are 32-bit registers."""
    low = f"{target[:-1]}w" if target[0] == "r" else target[1:]
    return f"mov {target}, {address}\nshr {target}, {GRANULE.bit_length() - 1}\nmovzx {target}, {low}"


def _if_of_another_stack(hint: str, label: str) -> str:
    """Jumps if the hint, which may be hidden, was not written for the granule whose last address is in rcx."""
    return f"""
        .scratch {hint}
        sub {hint}, rcx
        add {hint}, {GRANULE - 1}
        shl {hint}, {_HIDING_BITS}
        shr {hint}, {_HIDING_BITS}
        cmp {hint}, {REACH}
        jae @{label}
        .end_scratch
    """


def seal() -> str:
    """Fills the frame on rbp for the floor in r11, but for the words that belong to its hints."""
    return f"""
        .scratch rax
        lea rax, [rbp + r11]
        neg rax
        mov qword ptr [rbp - {FLOOR}], r11
        mov qword ptr [rbp - {SEAL}], rax
        mov qword ptr [rbp - {CANARY}], {CANARY_VALUE}
        mov qword ptr [rbp - {FORWARDS}], 0
        .end_scratch
    """


def claim() -> str:
    """Fills the frame on rbp for the floor in r11 and writes its hints."""
    push, pop = saving("rax", "rcx", "rdx", "rsi")
    return f"""
    .routine claim.displacing           ; another stack may have moved on by the time that its hint would be put back
        .cfa rsp, 40
        {_if_of_another_stack("rsi", "claim.foreign")}
        mov rsi, qword ptr [rdx + rax*8]
        jmp @claim.previous
    claim.foreign:
        xor esi, esi
        jmp @claim.previous

    .align 64
    .routine claim
        .clobbers nothing
        .falls_into arm
        {push}
        {seal()}
        lea rdx, [rip + @hints]
        mov rcx, rbp
        or rcx, {GRANULE - 1}
        {index("eax", "ebp")}
        mov rsi, qword ptr [rdx + rax*8]
        test rsi, rsi
        jne @claim.displacing
    claim.previous:
        mov qword ptr [rbp - {PREVIOUS}], rsi
    claim.shared:
        mov qword ptr [rbp - {SHARED}], rcx
    claim.write:
        mov qword ptr [rdx + rax*8], rbp
        sub rcx, {GRANULE}
        cmp rcx, r11
        jb @claim.done
        {index("eax", "ecx")}
        cmp rsi, qword ptr [rdx + rax*8]
        je @claim.shared
        jmp @claim.write
    claim.done:
        {pop}
    """


def release(name: str) -> tuple[str, str]:
    """Puts back the hints that the frame on rbp replaced, and leaves the length to wipe in rcx.

    The second part is the rare path, to be placed out of line. Another frame's hint means that a call inside this
    one never returned, or that the stack was copied away meanwhile. Marks may have lowered that frame's floor.
    """
    usual = f"""
        .scratch rcx, r8, r9, r10, r11
        mov r11, qword ptr [rbp - {FLOOR}]
        lea r8, [rip + @hints]
        mov rcx, rbp
        or rcx, {GRANULE - 1}
    {name}.granule:
        {index("r9d", "ecx")}
        cmp rbp, qword ptr [r8 + r9*8]
        jne @{name}.other
    {name}.restore:
        xor r10d, r10d
        cmp rcx, qword ptr [rbp - {SHARED}]
        cmovae r10, qword ptr [rbp - {PREVIOUS}]
        mov qword ptr [r8 + r9*8], r10
    {name}.next:
        sub rcx, {GRANULE}
        cmp rcx, r11
        jae @{name}.granule
        mov rcx, rbp
        sub rcx, r11
        .end_scratch
    """
    rare = f"""
        .scratch r9, r10, r11
    {name}.other:
        mov r10, qword ptr [r8 + r9*8]
        lea r9, [r10 + {GRANULE - 1}]
        sub r9, rcx
        cmp r9, {REACH}
        jae @{name}.next
        cmp r10, r11                    ; the top of the stack below this one
        jbe @{name}.next
        mov r9, qword ptr [r10 - {FLOOR}]
        add r9, qword ptr [r10 - {SEAL}]
        add r9, r10
        jne @{name}.judged
        cmp qword ptr [r10 - {CANARY}], {CANARY_VALUE}
        jne @{name}.judged
        cmp r11, qword ptr [r10 - {FLOOR}]
        jbe @{name}.judged
        mov r11, qword ptr [r10 - {FLOOR}]
        sub r11, 32                     ; off that frame's tripwire, which knows nothing of a signal during ours
    {name}.judged:
        {index("r9d", "ecx")}
        cmp r10, rbp
        jb @{name}.restore
        jmp @{name}.next
        .end_scratch
    """
    return usual, rare


def over_hints(name: str, change: str) -> str:
    """`push N; call name` does `change` to each hint at [rdx + rax*8] for N bytes below."""
    push, pop = saving("rax", "rcx", "rdx")
    return f"""
    .routine {name}
        .clobbers nothing
        {push}
        lea rdx, [rip + @hints]
        lea rcx, [rsp + 40]
        mov rax, rcx
        sub rax, qword ptr [rsp + 32]
        mov qword ptr [rsp + 32], rax
        or rcx, {GRANULE - 1}
    {name}.granule:
        {index("eax", "ecx")}
        {change}
    {name}.next:
        sub rcx, {GRANULE}
        cmp rcx, qword ptr [rsp + 32]
        jae @{name}.granule
        {pop}
        ret 8
    """


def forgetting() -> str:
    """Routines for code without a tracked frame, which must not follow the hints that earlier calls left on its stack.

    `forget` clears those hints. `hide` makes them unusable until `unhide`.
    """
    clear = "mov qword ptr [rdx + rax*8], 0"
    count = "word ptr [rdx + rax*8 + 6]"

    def if_ours(name: str) -> str:
        """Skips another stack's hint, or one stack could reveal a hint that the other has hidden."""
        return f"mov rax, qword ptr [rdx + rax*8]\n{_if_of_another_stack('rax', f'{name}.next')}\n{index('eax', 'ecx')}"

    return "".join(
        [
            over_hints("forget", clear),
            over_hints("hide", f"{if_ours('hide')}\nadd {count}, 1\njae @hide.next\n{clear}"),
            over_hints("unhide", f"{if_ours('unhide')}\ncmp {count}, 0\nje @unhide.next\nsub {count}, 1"),
        ]
    )
