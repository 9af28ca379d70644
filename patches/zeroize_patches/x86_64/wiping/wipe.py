"""Zeroes the stack below a frame, then returns from it. The registers are clear by now, so a signal spills nothing.

A short wipe jumps into the ladder, which is an unrolled run of stores with a rung for each length. A long one loops.
"""

from collections.abc import Collection, Sequence

from zeroize_patches.specs import Settings
from zeroize_patches.x86_64.abi import RED_ZONE
from zeroize_patches.x86_64.assembler import size_of
from zeroize_patches.x86_64.directives import scratch
from zeroize_patches.x86_64.processor import AVX512

from . import tripwire
from .frames import FRAME

ZERO = 2  # the vector register to store from: scratch in every convention, and never a result
GRAIN = 32  # every fixed length is a multiple of the usual store
# Past this a loop is as fast, and the ladder only fills the instruction cache.
AUTO_LADDER = 4096
LONGEST_LADDER = 65536
# Against speculation a length is rounded up to the next rung.
WIDEST_GAP = 1024
_STORES_A_ROUND = 4
# Keeps every displacement too large for one byte: the rungs are of one size, and Keystone mis-scales short zmm ones.
_BIAS = 0x2000


def _stores_a_round(is_limited: bool) -> int:
    """A hard limit on the stack has no room for a longer round."""
    return 1 if is_limited else _STORES_A_ROUND


def overshoot(step: int, is_limited: bool) -> int:
    """The most that a wipe adds by rounding to the grain, to a store and to a round of the loop."""
    return GRAIN + max(step, GRAIN) * (1 + _stores_a_round(is_limited))


def wipe_label(step: int, has_avx: bool) -> str:
    return f"wipe_{'avx' if has_avx else 'sse'}_{step}"


def _store(step: int, has_avx: bool, place: str, aligned: bool = True) -> str:
    if step == 8:
        return f"mov qword ptr [{place}], r10"
    register, suffix = {16: ("xmm", ""), 32: ("ymm", ""), 64: ("zmm", "64")}[step]
    return (
        f"{'v' if has_avx else ''}movdq{'a' if aligned else 'u'}{suffix} {register}word ptr [{place}], {register}{ZERO}"
    )


def wipes(settings: Settings, lengths: Collection[int], has_sparse: bool = False) -> str:
    """`lengths` are those of the entry points that have a fixed one. `has_sparse` is for their tripwires."""
    limit = {"auto": 0 if settings.speculative else AUTO_LADDER, "unrolled": LONGEST_LADDER}.get(settings.strategy, 0)
    if settings.speculative and settings.most_below is not None:
        limit = 0
    rungs = sorted({length for length in lengths if length <= limit})
    if settings.strategy == "unrolled" and settings.uses_tripwire:
        rungs = sorted({*rungs, *(length + _overhang(settings) for length in rungs)})
    elif limit and settings.strategy == "auto":
        rungs.append(limit)
    if settings.speculative and rungs:
        rungs += range(WIDEST_GAP, rungs[-1], WIDEST_GAP)
    rungs = sorted({-(-length // settings.step) * settings.step for length in rungs})
    forms = [(min(settings.step, 16), False), (min(settings.step, 32), True)]
    if settings.step == 64:
        forms.append((64, True))
    # Few processors lack AVX, so unless it is asked for they get no ladder, which would be the longest.
    code = "".join(
        _wipe(step, has_avx, settings, rungs if has_avx or settings.strategy != "auto" else [], has_sparse)
        for step, has_avx in forms
    )
    if settings.step < 64:
        return code
    choice = f"""
    .routine wipe_widest
        {FRAME}
        cmp dword ptr [rip + @level], {AVX512}
        je @{wipe_label(64, has_avx=True)}
        jmp @{wipe_label(32, has_avx=True)}
    """
    return choice + code


def _overhang(settings: Settings) -> int:
    return -(-tripwire.overhang(settings) // GRAIN) * GRAIN


def _wipe(step: int, has_avx: bool, settings: Settings, rungs: list[int], has_sparse: bool) -> str:
    name = wipe_label(step, has_avx)
    leave = f"""
        xor r8d, r8d
        xor r9d, r9d
        xor r11d, r11d
        sub ecx, ecx                    ; the last to set the flags
        leave
        .cfa rsp, 8
        .same rbp
        mov qword ptr [rsp - 8], rcx
        {"lfence" if settings.is_fenced else ""} ; the caller runs only once every branch above is settled
        ret
        {FRAME}
    """
    prologue = f"\n.align 64\n.routine {name}\n{FRAME}\n"
    if "stack" not in settings.clear:
        return f"{prologue}xor r10d, r10d\n{leave}"
    narrow = min(step, 16)
    unaligned_top = "\n".join(_store(narrow, has_avx, f"rbp - {n}", False) for n in range(narrow, step + 1, narrow))
    check, check_paths = signal_check(name, settings)
    if has_sparse:
        sparse = _check_tripwire(name, tripwire.SPARSE_OFFSETS if has_avx else tripwire.OFFSETS)
        check = f"test rcx, rcx\njs @{name}.sparse\n{check}"
        check_paths += f"\n{name}.sparse:\nneg rcx\n{_if_enabled(name)}\n{sparse}\njmp @{name}.sized"
    round_size = step * _stores_a_round(settings.most_below is not None)
    loop_stores = "\n".join(
        _store(step, has_avx, f"rcx + {_BIAS + round_size - n}") for n in range(step, round_size + 1, step)
    )
    return f"""
        {prologue}
        xor r8d, r8d
        xor r9d, r9d
        {"" if settings.signals == "detect" else "xor r11d, r11d"}
        {check}
    {name}.sized:
        xor r10d, r10d
        {unaligned_top}
        mov r8, rbp
        and r8, {-step}
        {_ladder(name, step, has_avx, settings, rungs) + leave if rungs else ""}
    {name}.loop:
        add rcx, {round_size - 1}
        and rcx, {-round_size}
        mov r9, r8
        sub r9, rcx
        mov rsp, r9                     ; first, so that neither a signal nor Valgrind sees stores below rsp
        lea rcx, [r8 - {_BIAS}]
        sub r9, {_BIAS}
    {name}.round:
        sub rcx, {round_size}           ; from high to low, so that a guard page is met
        {loop_stores}
        cmp rcx, r9
        ja @{name}.round
        {leave}
        {check_paths}
    """


def _if_enabled(name: str) -> str:
    return f"""
        mov r11, rbp
        sub r11, rcx
        xor r10d, r10d
        cmp byte ptr [rip + @tripwire_enabled], 1
        jne @{name}.signalled
    """


def _check_tripwire(name: str, offsets: Sequence[int]) -> str:
    return f"""
        {tripwire.check(offsets)}
        jne @{name}.signalled
        {tripwire.erase(offsets)}
        lea r8, [rcx - {RED_ZONE - 16}]
        cmp r8d, dword ptr [rip + @shallow]
        jg @{name}.deep
    """


def signal_check(name: str, settings: Settings) -> tuple[str, str]:
    """Adds to the length in rcx what a signal may have left, and goes on at `name.sized`.

    The second part holds the rare paths, to be placed out of line.
    """
    margin = "mov r11, rbp\nsub r11, rcx\ncall @below_signals\nmov rcx, rbp\nsub rcx, r11"
    if not settings.uses_tripwire:
        return scratch("rcx, r11", margin) if settings.signals == "always" else "", ""
    by_tripwire = _check_tripwire(name, tripwire.OFFSETS)
    usual = f"""
        .scratch rcx, r8, r10, r11
        {_if_enabled(name)}
        {tripwire.unless_run_wipes("r10", f"{name}.wired") if settings.may_rely_on_run else by_tripwire}
        .end_scratch
    """
    without_run = f"{name}.wired:\n{by_tripwire}\njmp @{name}.sized"
    rare = f"""
        .scratch rcx, r8, r10, r11
        {without_run if settings.may_rely_on_run else ""}
    {name}.deep:
        add rcx, {_overhang(settings)}
        jmp @{name}.sized
    {name}.signalled:
        {margin}
        jmp @{name}.sized
        .end_scratch
    """
    return usual, rare


def _ladder(name: str, step: int, has_avx: bool, settings: Settings, rungs: list[int]) -> str:
    """One run of stores from high to low, entered at the rung for the length in rcx."""
    lines = []
    for height in range(rungs[-1], 0, -step):
        if settings.speculative and height in rungs:
            lines.append(f"{name}.rung{height}:")
        lines.append(_store(step, has_avx, f"rcx + {_BIAS + height - step}"))
    if settings.speculative:  # an indirect jump could be steered anywhere
        choice = "\n".join(f"cmp r9d, {height}\njbe @{name}.to{height}" for height in rungs)
        entries = "\n".join(
            f"{name}.to{height}:\nsub r8, {height}\n{_lower()}\njmp @{name}.rung{height}" for height in rungs
        )
        enter = f"mov r9, rcx\n{choice}\n{entries}"
    else:
        enter = f"""
        add ecx, {step - 1}
        and ecx, {-step}
        sub r8, rcx
        shr ecx, {step.bit_length() - 1}
        imul ecx, ecx, {size_of(lines[-1])}
        lea r9, [rip + @{name}.bottom]
        sub r9, rcx
        {_lower()}
        notrack jmp r9
        """
    return "\n".join([f"cmp rcx, {rungs[-1]}", f"ja @{name}.loop", enter, *lines, f"{name}.bottom:"])


def _lower() -> str:
    return f"mov rsp, r8\nlea rcx, [r8 - {_BIAS}]"
