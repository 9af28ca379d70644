"""Everything that the user, a profile or debug information says about one library."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce
from pathlib import Path

from zeroize_analysis.elf.image import Image
from zeroize_analysis.elf.structures import FUNC
from zeroize_analysis.elf.unwind import UnwindTables
from zeroize_analysis.program.pipeline import function_names
from zeroize_patches.x86_64.abi import ANYTHING, SCALAR, Results

from zeroize_rewrite._core.options import Options
from zeroize_rewrite._errors import InputError

from .dwarf import read_dwarf
from .headers import read_headers
from .hosts import find_host
from .installed_headers import open_results, read_installed, useful_headers
from .policy import RETURNS, FunctionRule, load_policy, require_match, settle
from .profiles import find_embedded, find_profile
from .prototype import Prototype, superset, widest

# A library with more code is mostly something else than crypto, and would take ten minutes or more as a whole.
MOST_CODE_AS_A_WHOLE = 8 << 20


class Knowledge:
    def __init__(self, path: Path, image: Image, frames: UnwindTables, options: Options) -> None:
        self.options, self._path, self._image, self._frames = options, path, image, frames
        self.notes: list[str] = []
        exports = {symbol.name for _, symbol in image.exports}
        self.profile = None if image.is_program else find_profile(image.soname or path.name, exports)
        is_huge = not self.profile and sum(end - start for start, end in image.code_ranges) > MOST_CODE_AS_A_WHOLE
        # Whether crypto is only a part of the file.
        self.is_embedding = image.is_program or options.boundary == "crypto" or (is_huge and options.boundary == "auto")
        self._host = None if image.is_program or self.profile else find_host(image)
        self.profile = self._host.policy if self._host else self.profile
        self._exports = {symbol.full_name for _, symbol in image.exports}
        self.user_policies = [load_policy(Path(policy)) for policy in options.policies]
        self.policies = [*filter(None, [self.profile]), *self.user_policies]
        self._symbols = [s for s in image.local_symbols if s.type == FUNC and s.defined and image.is_code(s.value)]
        self._symbols += [symbol for _, symbol in image.exports]
        self._embedded = (
            find_embedded({symbol.name for symbol in self._symbols}) if self.is_embedding or self._host else []
        )
        self._addresses = {symbol.name: symbol.value for symbol in self._symbols}
        self._addresses |= {name: address for address, name in function_names(image).items()}
        self._addresses |= {symbol.full_name: symbol.value for _, symbol in image.exports}
        headers, folders = [*map(Path, options.headers)], [*map(Path, options.include_dirs)]
        self._headers = read_headers(headers, folders, options.defines) if headers else {}
        if headers and not (self._addresses.keys() if self.is_embedding else exports) & self._headers.keys():
            self.notes.append("the headers declare none of the library's exports")
        try:
            self._dwarf = read_dwarf(path)
        except InputError as error:
            self._dwarf = {}
            self.notes.append(f"debug information was not used: {error}")

    def address(self, name: str, what: str) -> int:
        """Finds a function by its symbol, by an address such as 0x1234, or by its name in the report."""
        if name in self._addresses:
            return self._addresses[name]
        try:
            address = int(name.removeprefix("sub_"), 16) if name.startswith(("0x", "sub_")) else None
        except ValueError:
            address = None
        if address is None:
            require_match(name, self._addresses.keys(), what)
            raise InputError(f"{what} {name!r} is a glob; name each function")
        frame = self._frames.at(address)
        if not self._image.is_code(address) or (frame and frame.row(address).depth != 8):
            raise InputError(f"{what} {name} is not the start of a function in the library")
        return address

    def entries(self) -> set[int]:
        return self._entries

    @cached_property
    def _entries(self) -> set[int]:
        named = [*self.options.entries, *(name for policy in self.policies for name in policy.entries)]
        return set[int]().union(*map(self._matching, named))

    def _matching(self, glob: str) -> set[int]:
        """A compiler gives a function's copies names such as `f.constprop.0`, and its rare paths `f.cold`."""
        if glob.startswith(("0x", "sub_")) and glob not in self._addresses:
            return {self.address(glob, "entry")}
        matches = re.compile(f"(?:{re.escape(glob)}\\Z|{fnmatch.translate(glob)})").match
        whole = (symbol for symbol in self._symbols if ".cold" not in symbol.name)
        found = {s.value for s in whole if matches(s.full_name) or matches(s.name.partition(".")[0])}
        return found or {self.address(glob, "entry")}

    def embedded_functions(self) -> dict[str, set[int]]:
        """Gives the functions of each library that is linked into this file, by its name."""
        found = {}
        for profile, interface, internals in self._embedded:
            names = interface | internals
            found[profile.identity.name] = {symbol.value for symbol in self._symbols if symbol.name in names}
        return found

    @cached_property
    def embedded_results(self) -> Results:
        """The most that a call through a pointer expects of a function of those libraries that has no rule."""
        rules = [settle([each.profile.policy], [""]).results or ANYTHING for each in self._embedded]
        return reduce(widest, rules, SCALAR)

    def _embedded_rule(self, name: str) -> tuple[FunctionRule, str]:
        """The version is not known, so only what holds for all of them counts: an integer may be of any width."""
        for profile, interface, _ in self._embedded:
            if name in interface:
                rule = settle([profile.policy], [name])
                results = rule.results and widest(rule.results, SCALAR)
                return FunctionRule(
                    results=results, may_be_void=True, structs_by_value=rule.structs_by_value
                ), profile.policy.source
        return FunctionRule(), ""

    def pointer_targets(self) -> dict[str, set[int]]:
        """Gives the declared targets, by a glob for the functions that call through the pointers."""
        found: dict[str, set[int]] = {}
        for rule in (rule for policy in self.policies for rule in policy.pointers):
            found.setdefault(rule.function, set()).update(self.address(name, "pointer target") for name in rule.targets)
        return found

    def table_names(self) -> dict[int, list[str]]:
        image, found = self._image, dict[int, list[str]]()
        starts = [cell for cell in image.relocations if cell - 8 not in image.relocations]
        for rule in (rule for policy in self.policies for rule in policy.tables):
            prefixes = tuple(map(bytes.fromhex, rule.preceded_by))
            for start in (start for start in starts if image.rest(start - 8, 8).startswith(prefixes)):
                functions = [image.pointer_at(start + 8 * index) or 0 for index in range(len(rule.functions))]
                for address, name in (
                    zip(functions, rule.functions, strict=True) if all(map(image.is_code, functions)) else ()
                ):
                    found[address] = [*dict.fromkeys([*found.get(address, ()), name])]
        return found

    def rule(self, names: Sequence[str]) -> FunctionRule:
        rule = settle(self.policies, names)
        if self._embedded and rule.structs_by_value is None:
            return replace(rule, structs_by_value=self._embedded_rule(names[0])[0].structs_by_value)
        return rule

    def waiver(self, names: Sequence[str]) -> str | None:
        def matches(patterns: Sequence[str]) -> bool:
            return any(name == glob or fnmatch.fnmatchcase(name, glob) for name in names for glob in patterns)

        if matches(self.options.skip):
            return "left out by --skip"
        return "left out by --only" if self.options.only and not matches(self.options.only) else self.rule(names).waive

    def prototype(self, address: int, names: Sequence[str]) -> Prototype | None:
        """One function may have been folded from several, so every name must be accounted for."""
        known = [self._prototype(address, name, len(names) == 1) for name in names]
        merged = known[0]
        for other in known[1:]:
            merged = merged and other and superset(merged, other)
        return merged

    def debug_prototype(self, address: int) -> Prototype | None:
        return self._dwarf.get(address)

    def installed_prototype(self, names: Sequence[str]) -> Prototype | None:
        """What the headers that came with the library say. They are read when first asked, which is seldom."""
        known = [each for name in names if (each := self.installed.get(name))]
        return reduce(superset, known) if len(known) == len(names) else None

    @cached_property
    def installed(self) -> dict[str, Prototype]:
        headers = useful_headers(self._path, self._image)
        found = read_installed(headers, open_results(self._path, self._image)) if headers else {}
        if headers and not found:
            why = "reading them failed" if found is None else "none that parses alone declares an export"
            self.notes.append(f"the installed headers were not used, since {why}")
        return found or {}

    def _prototype(self, address: int, name: str, is_only_name: bool) -> Prototype | None:
        found = self._headers.get(name) or (self._dwarf.get(address) if is_only_name else None)
        if found is None and self.profile:
            found = _ruled(None, settle([self.profile], [name]), self.profile.source)
        if found is None:
            found = _ruled(None, *self._embedded_rule(name))
        if found is None and self._host and (most := self._host.results_of(address)) and name not in self._exports:
            found = Prototype(most, None, False, self._host.policy.source, exact=most == SCALAR, may_be_void=True)
        if self.options.returns and (found is None or found.results == ANYTHING):
            found = _ruled(found, FunctionRule(results=SCALAR, may_be_void=True), "--returns scalar")
        return _ruled(found, settle(self.user_policies, [name]), "policy")


def _ruled(prototype: Prototype | None, rule: FunctionRule, source: str) -> Prototype | None:
    if rule.results is None and rule.stack_bytes is None and rule.variadic is None:
        return prototype
    prototype = prototype or Prototype(ANYTHING, None, False, source, exact=False, gives_results=False)
    if rule.results is not None:
        is_exact = rule.results not in (ANYTHING, RETURNS["scalar or double"])
        prototype = replace(prototype, results=rule.results, source=source, exact=is_exact, gives_results=True)
        prototype = replace(prototype, may_be_void=bool(rule.may_be_void), if_microsoft=None)
    if rule.stack_bytes is not None:
        prototype = replace(prototype, stack_bytes=rule.stack_bytes)
    return prototype if rule.variadic is None else replace(prototype, variadic=rule.variadic)
