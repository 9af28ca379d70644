"""Compares the branches and addresses of one call under different secrets, stock beside hardened."""

from collections.abc import Sequence
from dataclasses import replace

from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.program.pipeline import function_names
from zeroize_analysis.x86_64.decode import Decoder

from zeroize_rewrite._core.emulate.calls import GIVEN_BUDGET, Buffer, Filling, TrialCall
from zeroize_rewrite._core.emulate.endings import StoppedError
from zeroize_rewrite._core.emulate.machine import Library, Machine
from zeroize_rewrite._core.manifest import Manifest
from zeroize_rewrite._core.verify.bodies import with_room_for_marks
from zeroize_rewrite._core.verify.breach import BreachError
from zeroize_rewrite._core.verify.entry_points import WrappedEntry
from zeroize_rewrite._reports.model import Dependence, Timing

from .divergence import Site, divergences, steps

# The others are compared with the first. Zeros and ones between them flip every bit of it.
_SECRETS: tuple[tuple[Filling, int], ...] = (("random", 0), ("random", 1), ("zeros", 0), ("ones", 0))


def secret_calls(wrapped: WrappedEntry) -> list[TrialCall]:
    return [call for call in wrapped.given if any(isinstance(a, Buffer) and a.secret for a in call.arguments)]


class ConstantTime:
    def __init__(self, stock: Machine, hardened: Library, manifest: Manifest) -> None:
        self._generator, self._manifest = stock, manifest
        self._stock, self._hardened = (Machine(each, traces_accesses=True) for each in (stock.library, hardened))
        image = stock.library.image
        self._names, self._frames, self._decoder = function_names(image), UnwindTables(image), Decoder(image)
        self._starts = {*self._names, *hardened.trampolines}
        # A detour holds copies of the vendor's instructions.
        self._copies = {manifest.code + place.copy for place in manifest.moved}

    def check(self, wrapped: WrappedEntry) -> Timing:
        declared = secret_calls(wrapped)
        calls = declared or wrapped.given or wrapped.generate(self._generator)
        sites: set[Site] = set()
        compared, reasons, follows = 0, [str(calls)] if isinstance(calls, StoppedError) else [], False
        for call in () if isinstance(calls, StoppedError) else calls:
            variants = [_with_secret(call, *secret, is_declared=bool(declared)) for secret in _SECRETS]
            if variants[0] == variants[1]:
                reasons.append("takes no buffer that could hold a secret")
                continue
            stock = self._compare(self._stock, wrapped, variants)
            hardened = self._compare(self._hardened, wrapped, [*map(with_room_for_marks, variants)])
            stops = [each for each in (*stock, *hardened) if isinstance(each, StoppedError)]
            reasons += [f"{stop} with one of the secrets" for stop in stops]
            compared += not stops
            for vendors, found in zip(stock, hardened, strict=True):
                if not isinstance(vendors, StoppedError):
                    sites |= vendors
                    follows |= not isinstance(found, StoppedError) and self._judge(wrapped, vendors, found)
        return Timing(
            name=wrapped.name,
            secrets_declared=bool(declared),
            calls=compared,
            not_checked=next(iter(reasons), None),
            dependences=sorted({self._describe(site) for site in sites}),
            wipe_follows=follows,
        )

    def _compare(
        self, machine: Machine, wrapped: WrappedEntry, variants: Sequence[TrialCall]
    ) -> list[set[Site] | StoppedError]:
        """Each later variant against the first. Naming the instructions is slow, so it waits for a difference."""
        function, found = wrapped.entry.real, list[set[Site] | StoppedError]()
        first, named = machine.run(function, variants[0]), None
        for variant in variants[1:]:
            run = first if first.stop else machine.run(function, variant)
            if run.stop or run.trace == first.trace:
                found.append(run.stop or set())
                continue
            machine.names_accesses = True
            named = named or steps(machine.run(function, variants[0]).trace, machine.lines)
            sites = divergences(named, steps(machine.run(function, variant).trace, machine.lines))
            machine.names_accesses = False
            found.append(sites or StoppedError("differs at a place that cannot be named"))
        return found

    def _judge(self, wrapped: WrappedEntry, vendors: set[Site], hardened: set[Site]) -> bool:
        """Raises if hardening added a dependence. True if the added code only follows one of the vendor's."""
        base = self._hardened.base
        ours = {s for s in hardened if self._is_added(s.address - base)}
        moves_the_stack = any(site.kind == "branch" or site.touched in self._stock.stack for site in vendors)
        if added := (set() if moves_the_stack else ours) if vendors else ours or hardened:
            site = min(added)
            raise BreachError(
                f"{wrapped.name}: hardening added a secret-dependent {site.kind} at {site.address - base:#x}"
            )
        return bool(ours)

    def _is_added(self, address: int) -> bool:
        return self._manifest.code <= address < self._hardened.library.image.end and address not in self._copies

    def _describe(self, site: Site) -> Dependence:
        imported = self._stock.import_at(site.address)
        address = (site.caller if imported else site.address) - self._stock.base
        found = self._decoder.at(address)
        if found is None:  # the entry point jumped to the import
            return Dependence(0, "import", "its last call", imported or "")
        frame = self._frames.at(address)
        start = frame.start if frame else max((start for start in self._starts if start <= address), default=address)
        place = f"{self._names.get(start, f'sub_{start:x}')}+{address - start:#x}"
        if imported:
            return Dependence(address, "import", place, imported)
        return Dependence(address, site.kind, place, f"{found.mnemonic} {found.text}".strip())


def _with_secret(call: TrialCall, filling: Filling, seed: int, is_declared: bool) -> TrialCall:
    """Where no secret is declared, every buffer counts as one."""
    arguments = (
        replace(each, filling=filling, seed=seed)
        if isinstance(each, Buffer) and (each.secret or not is_declared)
        else each
        for each in call.arguments
    )
    return TrialCall(tuple(arguments), call.setup, GIVEN_BUDGET)
