"""A thread's registers by name, from the two register sets that ptrace and core files share."""

import struct
from dataclasses import dataclass

NT_PRSTATUS, NT_FPREGSET, NT_X86_XSTATE = 1, 2, 0x202
# struct user_regs_struct
GENERAL = (
    *("r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8", "rax", "rcx", "rdx", "rsi", "rdi"),
    *("orig_rax", "rip", "cs", "eflags", "rsp", "ss", "fs_base", "gs_base", "ds", "es", "fs", "gs"),
)
GENERAL_SET = struct.Struct(f"<{len(GENERAL)}Q")
_X87, _XMM, _YMM_HIGH, _AFTER_AVX = 32, 160, 576, 832  # offsets in an XSAVE area
_ENABLED, _AVX512 = 464, 0b1110_0000  # the kernel keeps XCR0 in bytes that the processor leaves alone
# Intel leaves room for MPX before the AVX-512 state and AMD does not. Only the area's size tells, in a core file.
_INTEL_MASKS, _INTEL_AVX512_END = 1088, 2688


@dataclass(frozen=True, repr=False)
class ThreadState:
    tid: int
    general: bytes
    vector: bytes  # an XSAVE area, or its first 512 bytes

    def value(self, register: str) -> int:
        """0 in a 32-bit process, whose registers are laid out otherwise."""
        if len(self.general) != GENERAL_SET.size:
            return 0
        return int(GENERAL_SET.unpack(self.general)[GENERAL.index(register)])

    def registers(self) -> dict[str, bytes]:
        if len(self.general) == GENERAL_SET.size:
            named = {name: self.general[8 * index :][:8] for index, name in enumerate(GENERAL)}
        else:
            named = {"general registers": self.general}
        return named | _vector_registers(self.vector)


def _vector_registers(area: bytes) -> dict[str, bytes]:
    def bank(start: int, size: int, count: int) -> list[bytes]:
        return [area[start + size * index :][:size] for index in range(count)]

    named = {f"st{index}": content for index, content in enumerate(bank(_X87, 16, 8))}
    vectors = [low + high for low, high in zip(bank(_XMM, 16, 16), bank(_YMM_HIGH, 16, 16), strict=True)]
    rest = _AFTER_AVX
    if len(area) > _AFTER_AVX and area[_ENABLED] & _AVX512:
        masks = _INTEL_MASKS if len(area) >= _INTEL_AVX512_END else _AFTER_AVX
        upper_halves, upper_bank, rest = masks + 8 * 8, masks + 8 * 8 + 16 * 32, masks + 8 * 8 + 16 * 32 + 16 * 64
        named |= {f"k{index}": content for index, content in enumerate(bank(masks, 8, 8))}
        vectors = [low + high for low, high in zip(vectors, bank(upper_halves, 32, 16), strict=True)]
        vectors += bank(upper_bank, 64, 16)
    for index, content in enumerate(vectors):
        used = len(content.rstrip(b"\0"))
        width = next(prefix for size, prefix in ((16, "xmm"), (32, "ymm"), (64, "zmm")) if used <= size)
        named[f"{width}{index}"] = content
    return named | {"extended state": area[rest:]}  # AMX's tiles, APX's registers, and whatever comes next
