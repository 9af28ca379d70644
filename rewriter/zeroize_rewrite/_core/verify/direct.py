"""A direct copy does what the ordinary one does while each of its own slots holds the library's own function."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import islice

from iced_x86 import Code, Mnemonic, OpKind
from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import DT, SYMBOL, R
from zeroize_analysis.x86_64.iced import decode_at, decode_range

from zeroize_rewrite._core.direct import Difference, other_form
from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._errors import VerificationError

_GLOBAL_FUNCTION = 0x12  # st_info
_TESTING_STUB = [Code.LEA_R64_M, Code.CMP_R64_RM64, Code.JNE_REL8_64, Code.JMP_REL32_64]
_TESTING_STUB_BYTES = 21


def check_direct(ordinary: Image, manifest: Manifest, differences: Sequence[Difference]) -> None:
    direct, functions = Image(other_form(ordinary.data, differences)), _own_functions(ordinary, manifest)
    behind = cache(partial(_behind, ordinary, functions))
    for offset, mask in differences:
        loads = (load for load in ordinary.loads if 0 <= offset - load.offset < load.file_size)
        address = next((load.address + offset - load.offset for load in loads), 0)
        old, new = decode_at(ordinary, address), decode_at(direct, address)
        if old.op0_kind == OpKind.NEAR_BRANCH64:
            function, has_same_form = behind(old.near_branch_target), (new.code, new.len) == (old.code, old.len)
        else:
            function, has_same_form = behind(address), new.code == Code.JMP_REL32_64 and new.len <= old.len
        if not has_same_form or new.near_branch_target != function or any(mask[old.len :]):
            raise VerificationError(f"the direct call at offset {offset:#x} does not lead where its slot does")


def _behind(image: Image, functions: Mapping[int, int], address: int) -> int | None:
    """Where this code leads while nothing interposes, if it is a jump through a slot or a stub that only tests one."""
    first = decode_at(image, address)
    if first.mnemonic == Mnemonic.ENDBR64:
        first = decode_at(image, first.next_ip)
    if first.code == Code.JMP_RM64 and first.is_ip_rel_memory_operand:
        return functions.get(first.ip_rel_memory_address)
    stub = list(islice(decode_range(image, first.ip, first.ip + _TESTING_STUB_BYTES), len(_TESTING_STUB)))
    if [each.code for each in stub] != _TESTING_STUB or not stub[1].is_ip_rel_memory_operand:
        return None
    function = functions.get(stub[1].ip_rel_memory_address)
    return function if stub[-1].near_branch_target == function else None


def _own_functions(image: Image, manifest: Manifest) -> dict[int, int]:
    """By slot, for the names that the loader's module looks for in other files."""
    wrapped, found = manifest.wrapped_functions, {}
    for slot, relocation in image.relocations.items():
        if relocation.type in (R.JUMP_SLOT, R.GLOB_DAT):
            _, info, _, _, value, _ = image.unpack(
                SYMBOL.format, image.tags[DT.SYMTAB] + relocation.symbol * SYMBOL.size
            )
            if info == _GLOBAL_FUNCTION and value in wrapped:
                found[slot] = wrapped[value]
    return found
