"""Each function of a partial boundary starts with a jump to its own stand-in, and goes on where its body now is."""

from zeroize_analysis.x86_64.decode import Decoder

from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._core.verify.breach import BreachError


def check_heads(stock: Decoder, hardened: Decoder, manifest: Manifest) -> dict[int, int]:
    """Gives where the jump at each site must lead."""
    stand_ins, detours = manifest.stand_ins, {detour.start: offset for offset, detour in manifest.detours}
    if manifest.partial and {place.head.real for place in manifest.heads} != set(stand_ins.values()):
        raise BreachError("nothing leads to one of its trampolines")
    for head, way_in, body in manifest.heads:
        first, filler = stock.at(head.real), hardened.at(manifest.code + body)
        site = head.real + first.size if first and first.mnemonic == "endbr64" else head.real
        is_whole = filler and filler.mnemonic == "nop" and detours.get(head.site) == body + filler.size
        # A keeper is run, which shows where it leads.
        if head.site != site or not is_whole or not (head.keeper or stand_ins.get(manifest.code + way_in) == head.real):
            raise BreachError(f"the start of the function at {head.real:#x} does not lead where it should")
    return {place.head.site: manifest.code + place.way_in for place in manifest.heads}
