"""Records the stack that is used where no hint is believed. It is slower than a floor, and need not know whose it is.

A *trail* is a word for each step of stack, with the time by a clock that each trail advances. A call that returns
follows the steps below its floor that are newer than itself, and wipes them too. It never follows an older one, which
may lie in memory that is no longer a stack.

The words of one granule make up a *leaf*. A granule keeps its leaf for good, so no stack can lose a word to another.
Once there is none left, the trail is *full*, and each mark that believes no hint wipes for itself.
"""

from zeroize_patches.specs import Settings
from zeroize_patches.x86_64.memory import CLOCK_AT, IS_FULL_AT, LEAF_BYTES, LEAVES, LEAVES_AT, OWNERS_OF_LEAVES_AT
from zeroize_patches.x86_64.system import saving

from .hints import CROSSED, GRANULE, STATE, index, spoil_if_high, table

STEP = 128
_WORD = LEAF_BYTES * STEP // GRANULE
assert _WORD == 8, "a shorter time would come round again within minutes"
# Below the last step. A tripwire that an abandoned call left knows nothing of a signal that came before that call.
_OFF_TRIPWIRE = 32
_SPREAD = -0x61C88647  # 2**32 over the golden ratio
# A search runs on to the last leaf, so none starts near it.
_FIRST_CHOICES = LEAVES * 7 // 8
_LONGEST = GRANULE << 16  # by then it has crossed every granule


def rounding(settings: Settings) -> int:
    """The most by which following a trail goes below the stack that was asked for."""
    return STEP + (_OFF_TRIPWIRE if settings.uses_tripwire else 0)


def routines(settings: Settings) -> str:
    return (
        _find_leaf("find_leaf", takes=False) + _find_leaf("take_leaf", takes=True) + _lay(settings) + _follow(settings)
    )


def _find_leaf(name: str, takes: bool) -> str:
    """Gives in rsi the leaf for the address in rcx, with the table in rdx. It sets the carry flag if there is none."""
    owner = f"qword ptr [rdx + rsi*8 + {OWNERS_OF_LEAVES_AT}]"
    take = f"lock cmpxchg {owner}, r8\nje @{name}.found\ncmp rax, r8\nje @{name}.found"
    return f"""
    .routine {name}
        .clobbers rax, rsi, r8
        mov r8, rcx
        or r8, {GRANULE - 1}
        mov rsi, rcx
        shr rsi, {GRANULE.bit_length() - 1}
        imul esi, esi, {_SPREAD}
        imul rsi, rsi, {_FIRST_CHOICES}
        shr rsi, 32
    {name}.look:
        mov rax, {owner}
        cmp rax, r8
        je @{name}.found
        test rax, rax
        jne @{name}.next
        {take if takes else f"jmp @{name}.none"}
    {name}.next:
        add esi, 1
        cmp esi, {LEAVES}
        jb @{name}.look
    {name}.none:
        stc
        ret
    {name}.found:
        imul esi, esi, {LEAF_BYTES}
        lea rsi, [rdx + rsi + {LEAVES_AT}]
        clc
        ret
    """


def _word_in_rax() -> str:
    return f"mov eax, ecx\nand eax, {GRANULE - STEP}\nshr eax, {(STEP // _WORD).bit_length() - 1}"


def _lay(settings: Settings) -> str:
    """Each also marks the granules below its first as crossed. It sets the carry flag if the trail is full."""
    names = ("rax", "rcx", "rdx", "rsi", "rdi", "r8", "r11")
    push, pop = saving(*names)
    return f"""
    .routine lay_frame_trail            ; from rbp to r11. It takes a pushed word, which it ignores.
        .clobbers nothing
        {push}
        mov rcx, rbp
        jmp @lay_trail.between

    .routine lay_trail                  ; over a size that was pushed, from where rsp was before that
        .clobbers nothing
        {push}
        lea rcx, [rsp + {8 * len(names) + 16}]
        mov r11, rcx
        sub r11, qword ptr [rsp + {8 * len(names) + 8}]
    lay_trail.between:
        lea rax, [rcx - {_LONGEST}]
        cmp r11, rax
        cmovl r11, rax
        {table("rdx", settings)}
        mov edi, 1
        lock xadd qword ptr [rdx - {-CLOCK_AT}], rdi
        add rdi, 1
        and rcx, {-STEP}
    lay_trail.granule:
        {spoil_if_high("lay_trail.leaf")}
        call @take_leaf
        jb @lay_trail.full
    lay_trail.step:
        {_word_in_rax()}
        mov qword ptr [rsi + rax], rdi
        cmp rcx, r11
        jle @lay_trail.done
        sub rcx, {STEP}
        jb @lay_trail.done
        test eax, eax
        jne @lay_trail.step
    lay_trail.cross:
        {index("eax", "ecx")}
        lock or word ptr [rdx + rax*8 + {STATE}], {CROSSED}
        jmp @lay_trail.granule
    lay_trail.full:
        mov dword ptr [rdx - {-IS_FULL_AT}], 1
        and rcx, {-GRANULE}
        cmp rcx, r11
        jle @lay_trail.done
        sub rcx, {STEP}
        jae @lay_trail.cross
    lay_trail.done:
        xor eax, eax
        cmp eax, dword ptr [rdx - {-IS_FULL_AT}]
        {pop}
        ret 8
    """


def _follow(settings: Settings) -> str:
    push, pop = saving("rax", "rdx", "rsi")
    return f"""
    .routine follow_trail               ; lowers the floor in r11 past each step since the time in r10. r8 is the table.
        .clobbers rcx, r8, r11
        {push}
        mov rdx, r8
        cmp qword ptr [rdx - {-CLOCK_AT}], r10
        jbe @follow_trail.done
        mov rcx, r11
        and rcx, {-STEP}
    follow_trail.granule:
        call @find_leaf
        jb @follow_trail.done
    follow_trail.step:
        {_word_in_rax()}
        cmp qword ptr [rsi + rax], r10
        jbe @follow_trail.done
        {f"lea r11, [rcx - {_OFF_TRIPWIRE}]" if settings.uses_tripwire else "mov r11, rcx"}
        sub rcx, {STEP}
        jb @follow_trail.done
        test eax, eax
        jne @follow_trail.step
        jmp @follow_trail.granule
    follow_trail.done:
        {pop}
        ret
    """
