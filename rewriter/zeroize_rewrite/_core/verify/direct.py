"""A direct copy does what the ordinary one does while each of its own slots holds the library's own function."""

from collections.abc import Sequence

from iced_x86 import Code, Instruction, Mnemonic, OpKind
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import DT, SYMBOL, R
from zeroize_analysis.x86_64.iced import decode_at

from zeroize_rewrite._core.direct import Difference, other_form
from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._errors import VerificationError

_GLOBAL_FUNCTION = 0x12  # st_info


def check_direct(ordinary: Image, manifest: Manifest, differences: Sequence[Difference]) -> None:
    direct, functions = Image(other_form(ordinary.data, differences)), _own_functions(ordinary, manifest)
    for offset, mask in differences:
        loads = (load for load in ordinary.loads if 0 <= offset - load.offset < load.file_size)
        address = next((load.address + offset - load.offset for load in loads), 0)
        old, new = decode_at(ordinary, address), decode_at(direct, address)
        jump = old
        if old.op0_kind == OpKind.NEAR_BRANCH64:
            jump = _past_landing(ordinary, old.near_branch_target)
            has_same_form = (new.code, new.len) == (old.code, old.len)
        else:
            has_same_form = new.code == Code.JMP_REL32_64 and new.len <= old.len
        is_slot = jump.code == Code.JMP_RM64 and jump.is_ip_rel_memory_operand
        function = functions.get(jump.ip_rel_memory_address) if is_slot else None
        if not has_same_form or new.near_branch_target != function or any(mask[old.len :]):
            raise VerificationError(f"the direct call at offset {offset:#x} does not lead where its slot does")


def _past_landing(image: Image, address: int) -> Instruction:
    first = decode_at(image, address)
    return decode_at(image, first.next_ip) if first.mnemonic == Mnemonic.ENDBR64 else first


def _own_functions(image: Image, manifest: Manifest) -> dict[int, int | None]:
    """By slot, for the names that the loader's module looks for in other files."""
    start, wrapped, found = image.tags.get(DT.JMPREL, 0), manifest.wrapped_functions, {}
    size = image.tags.get(DT.PLTRELSZ, 0)
    for slot, relocation in image.relocations.items():
        if relocation.type == R.JUMP_SLOT and relocation.record in range(start, start + size):
            _, info, _, _, value, _ = image.unpack(
                SYMBOL.format, image.tags[DT.SYMTAB] + relocation.symbol * SYMBOL.size
            )
            found[slot] = wrapped.get(value) if info == _GLOBAL_FUNCTION else None
    return found
