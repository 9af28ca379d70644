"""Each switch of a pool is one bit of the stock file's writable data, and is set."""

from zeroize_analysis.elf.image import Image

from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._core.verify.breach import BreachError

from .ledger import Ledger


def check_switches(stock: Image, hardened: Image, manifest: Manifest, ledger: Ledger) -> None:
    for switch in manifest.release_wipes.switches:
        (old,), (new,) = (image.read(switch.address, 1) for image in (stock, hardened))
        if switch.mask.bit_count() != 1 or stock.is_constant(switch.address) or new != old | switch.mask:
            raise BreachError(f"the switch at {switch.address:#x} is not as the manifest says")
        ledger.explain(switch.address, 1)
