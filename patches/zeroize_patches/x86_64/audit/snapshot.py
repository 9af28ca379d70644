"""Saves, copies and restores the registers of the thread in r13."""

from zeroize_patches.x86_64.abi import CALLEE_SAVED, SCRATCH

from .layout import COMPONENTS, GENERAL_BYTES, LEGACY_BYTES, LEGACY_START, Thread

PUSHED = (*SCRATCH, *CALLEE_SAVED)  # as they lie in memory
PUSH_ALL = "\n".join(f"push {register}" for register in reversed(PUSHED))
POP_ALL = "\n".join(f"pop {register}" for register in PUSHED)
COPY = "rep movsb byte ptr [rdi], byte ptr [rsi]"
FILL = "rep stosb byte ptr [rdi], al"

_WANTED = 0b11 | sum(1 << number for number in COMPONENTS)
# No processor puts a wanted component past this, so the area reads as zero from here on.
_AREA_USED = 2688
# With the operand [rdi]. Keystone and Capstone share no spelling for these.
_AT_RDI = {"xsave64": "480fae27", "xrstor64": "480fae2f", "fxsave64": "480fae07", "fxrstor64": "480fae0f"}


def routines() -> str:
    gather = "\n".join(
        f"""
        lea rsi, [r13 + {Thread.XSAVE}]
        add rsi, qword ptr [rax + {8 * number}]
        mov ecx, {size}
        {COPY}
        """
        for number, size in COMPONENTS.items()
    )
    return f"""
    .routine save_state
        .outermost
        lea rdi, [r13 + {Thread.XSAVE}]
        mov ecx, {_AREA_USED}
        xor eax, eax
        {FILL}
        {_with_area("save")}

    .routine restore_state
        .outermost
        {_with_area("rstor")}

    .routine snapshot                   ; to rdi, with the general registers from rsi
        .outermost
        mov ecx, {GENERAL_BYTES}
        {COPY}
        push rdi
        call @save_state
        pop rdi
        lea rsi, [r13 + {Thread.XSAVE + LEGACY_START}]
        mov ecx, {LEGACY_BYTES}
        {COPY}
        lea rax, [rip + @component_offsets]
        {gather}
        ret
    """


def _with_area(verb: str) -> str:
    return f"""
        lea rdi, [r13 + {Thread.XSAVE}]
        cmp qword ptr [rip + @enabled_state], 0
        je @legacy_{verb}
        mov eax, {_WANTED}
        xor edx, edx
        .bytes {_AT_RDI[f"x{verb}64"]}
        ret
    legacy_{verb}:
        .bytes {_AT_RDI[f"fx{verb}64"]}
        ret
    """
