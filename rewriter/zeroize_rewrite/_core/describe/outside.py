"""What the report says of code outside the file: each allowance, and in plain words what an entry point rests on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property

from zeroize_analysis import libc
from zeroize_analysis.program.reach import CALLBACK, LAZY_BINDING

from zeroize_rewrite._core.plan.analysed import AnalysedLibrary
from zeroize_rewrite._core.plan.plan import Plan
from zeroize_rewrite._reports.model import Allowance, AllowanceKind, PointerImport
from zeroize_rewrite._reports.text import some

_NAMES_SHOWN = 3
_DECLARED = "declared depth of "
_IN_WORDS: dict[AllowanceKind, str] = {
    "simple": "memset and the like ({names})",
    "C library": "the C library ({names})",
    "dependency": "another library ({names})",
    "unknown": "imports that nothing is known about ({names})",
    "callback": "code behind a pointer, such as your callback,",
    "own code": "code of the file that lies beside the boundary ({names})",
    "lazy binding": "the loader, when it binds a symbol,",
    "policy": "what your policy declares ({names})",
}


class OutsideCode:
    def __init__(self, library: AnalysedLibrary, plan: Plan) -> None:
        self._library, self._plan = library, plan
        reserved = sorted(plan.depths.reserves.allowances.items())
        self.allowances = {name: self._allowance(name, size) for name, size in reserved}
        self._sentences: dict[frozenset[str], str] = {}

    def rests_on(self, names: frozenset[str]) -> str:
        """Completes "the grade rests on ...". Thousands of entry points may share one set of allowances."""
        if names not in self._sentences:
            by_kind: defaultdict[str | None, list[Allowance]] = defaultdict(list)
            for name in sorted(names):
                by_kind[self.allowances[name].kind].append(self.allowances[name])
            parts = [_in_words(words, by_kind[kind]) for kind, words in _IN_WORDS.items() if kind in by_kind]
            self._sentences[names] = f"only {parts[0]}" if len(parts) == 1 else "; ".join(parts)
        return self._sentences[names]

    @cached_property
    def pointer_imports(self) -> list[PointerImport]:
        library, reserves = self._library, self._plan.depths.reserves
        functions = (library.program.functions[address] for address in self._plan.boundary.protected)
        calls = [call for each in functions for call in each.calls if call.address not in reserves.dying_calls]
        wiped = {}
        if any(call.is_open for call in calls):
            wiped = dict.fromkeys(library.program.escaping_imports, reserves.unmarked)
        for name in {name for call in calls if call.route == "pointer" for name in call.imports}:
            wiped.setdefault(name, library.budget.allow(library.allowances.of(name)))
        return [
            PointerImport(name, self._provider(name), library.allowances.of(name), size)
            for name, size in sorted(wiped.items())
        ]

    def advice(self) -> Iterator[str]:
        """Of the imports that come from no dependency. The others make their library a gap."""
        if deep := [each.name for each in self.allowances.values() if each.may_be_passed]:
            names = ", ".join(deep)
            yield f"{names} may take 35 KB of stack, by the format; allow that with `allowances.imports` in a --policy"
        if shallow := [each.name for each in self.pointer_imports if not each.library and each.size > each.wiped]:
            yield f"a call through a pointer wipes less stack than these imports are allowed: {', '.join(shallow)}"

    @cached_property
    def _open_formats(self) -> set[str]:
        """The imports that get a format which may take them past their allowance."""
        functions = (self._library.program.functions[address] for address in self._plan.boundary.protected)
        calls = (call for each in functions for call in each.calls if call.format_may_go_deep)
        living = (call for call in calls if call.address not in self._plan.depths.reserves.dying_calls)
        return {libc.converting(name, call.floats) for call in living for name in call.imports}

    def _allowance(self, name: str, size: int) -> Allowance:
        if name == CALLBACK:
            return Allowance(name, size, "the user's code, called through a pointer", "callback")
        if name == LAZY_BINDING:
            return Allowance(name, size, "the loader's resolver", "lazy binding")
        source = "policy" if name.startswith(_DECLARED) else self._library.allowances.describe(name)[1]
        if source == "policy":
            return Allowance(name, size, source, "policy")
        return Allowance(
            name, size, source, self._kind(name), libc.may_pass_allowance(name) or name in self._open_formats
        )

    def _kind(self, name: str) -> AllowanceKind:
        if name.endswith((libc.NOT_ANALYSED, libc.NEVER_RETURNS)):
            return "own code"
        if libc.is_known(name):
            return "simple" if libc.describe(name) == libc.describe("memset") else "C library"
        if name not in self._library.allowances.found:
            return "unknown"
        return "dependency" if self._provider(name) else "C library"

    def _provider(self, name: str) -> str | None:
        provider = self._library.allowances.provider(name)
        return provider.name if provider else None


def _in_words(words: str, allowances: Sequence[Allowance]) -> str:
    names = some([allowance.name.removeprefix(_DECLARED) for allowance in allowances], _NAMES_SHOWN)
    return f"{words.format(names=names)} using at most {max(each.size for each in allowances):,} bytes of stack"
