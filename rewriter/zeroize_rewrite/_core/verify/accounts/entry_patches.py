"""Each function of a partial boundary starts with a jump to its own added code, and goes on where its body now is."""

from zeroize_analysis.x86_64.decode import Decoder

from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._core.verify.breach import BreachError


def check_entry_patches(stock: Decoder, hardened: Decoder, manifest: Manifest) -> dict[int, int]:
    """Gives where the jump at each site must lead."""
    wrapped_functions, detours = (
        manifest.wrapped_functions,
        {detour.start: offset for offset, detour in manifest.detours},
    )
    if manifest.partial and {place.patch.real for place in manifest.entry_patches} != set(wrapped_functions.values()):
        raise BreachError("nothing leads to one of its trampolines")
    for patch, destination, body in manifest.entry_patches:
        first, filler = stock.at(patch.real), hardened.at(manifest.code + body)
        site = patch.real + first.size if first and first.mnemonic == "endbr64" else patch.real
        is_whole = filler and filler.mnemonic == "nop" and detours.get(patch.site) == body + filler.size
        # A saver is run, which shows where it leads.
        if (
            patch.site != site
            or not is_whole
            or not (patch.saver or wrapped_functions.get(manifest.code + destination) == patch.real)
        ):
            raise BreachError(f"the start of the function at {patch.real:#x} does not lead where it should")
    return {place.patch.site: manifest.code + place.destination for place in manifest.entry_patches}
