"""Asks the processor, on the first call, which registers it has and how large a signal frame is."""

from zeroize_patches.specs import Settings

from .system import saving

SSE2, AVX, AVX512 = 1, 2, 3

_OSXSAVE, _HAS_AVX = 1 << 27, 1 << 28
_AVX_STATE, _AVX512_STATE = 0b110, 0b1110_0110
TILE_STATE, _APX_STATE = 0b11 << 17, 1 << 19
FXSAVE_AREA, AVX512_AREA = 512, 2696
# The kernel's rt_sigframe lies below the register area; both are aligned.
SIGNAL_CONTEXT = 440 + 64 + 16
# No register area with AVX-512 in it is smaller than this.
_CERTAIN_AREA = 2400
# The margin must cover the tripwire itself, whatever the processor.
_LEAST_AREA = 2560
_RUNNING_ON_VALGRIND = 0x1001


def margin(register_area: int, settings: Settings) -> int:
    return max(register_area, _LEAST_AREA) + SIGNAL_CONTEXT + settings.handler_allowance


def detect(settings: Settings, also: str = "") -> str:
    """Threads may race here: they store the same values. `also` sets further variables, through rax."""
    push, pop = saving("rax", "rbx", "rcx", "rdx", "rsi", "rdi", "r11")
    limit = "" if settings.most_below is None else f"mov edx, {settings.most_below}\ncmp eax, edx\ncmova eax, edx"
    return f"""
    .routine detect
        .clobbers nothing
        {push}
        .saved rbx, -24
        mov esi, {SSE2}
        mov edi, {FXSAVE_AREA}
        mov eax, 1
        cpuid
        test ecx, {_OSXSAVE}
        je @detect.sized
        mov r11d, ecx
        mov eax, 13
        xor ecx, ecx
        cpuid
        mov edi, ebx
        test r11d, {_HAS_AVX}
        je @detect.sized
        xor ecx, ecx
        xgetbv                          ; what the kernel has enabled, not what the processor could do
        bt eax, {_APX_STATE.bit_length() - 1}
        setb byte ptr [rip + @has_apx]
        test eax, {TILE_STATE}
        je @detect.no_tiles
        add edi, {margin(0, settings) - _LEAST_AREA}
        mov dword ptr [rip + @tile_margin], edi
        mov edi, {AVX512_AREA}
    detect.no_tiles:
        not eax
        test al, {_AVX_STATE}
        jne @detect.sized
        mov esi, {AVX}
        test al, {_AVX512_STATE}
        jne @detect.sized
        mov esi, {AVX512}
    detect.sized:
        mov eax, {_CERTAIN_AREA}
        cmp edi, eax
        cmovb eax, edi
        mov dword ptr [rip + @shallow], eax
        mov eax, {_LEAST_AREA}
        cmp edi, eax
        cmova eax, edi
        add eax, {margin(0, settings) - _LEAST_AREA}
        {limit}
        mov dword ptr [rip + @margin], eax
        {also}
        lea rax, [rip + @detect.request]
        xor edx, edx
        rol rdi, 3                      ; Valgrind's client request: these five do nothing anywhere else
        rol rdi, 13
        rol rdi, 61
        rol rdi, 51
        xchg rbx, rbx
        test edx, edx
        sete al                         ; Valgrind objects to the tripwire, so the margin is always wiped there
        mov dword ptr [rip + @level], esi
        mov byte ptr [rip + @tripwire_enabled], al
        {pop}
        ret
    detect.request:
        .constant {_RUNNING_ON_VALGRIND.to_bytes(48, "little").hex()}
    """
