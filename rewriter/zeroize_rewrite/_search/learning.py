"""Records the keys that pass through the functions that profiles list, and which of them a process still uses."""

import os
import re
from dataclasses import dataclass, field

from zeroize_rewrite._core.knowledge.key_functions import Operand, Releases, TakesKey, key_functions
from zeroize_rewrite._system import ptrace
from zeroize_rewrite._system.process import ProcessFiles, mapping_at

from .breakpoints import Breakpoints, Call
from .modules import ModuleCache
from .secret_set import SecretSet

_ARGUMENT_REGISTERS = ("rdi", "rsi", "rdx", "rcx", "r8", "r9")
_WORD, _INT = 8, (1 << 32) - 1  # a size may be an int, whose register has anything above it
_LONGEST_KEY = 1024
_HOLDER_REACH = 1024  # how far into an object its key may lie


@dataclass
class KeyUses:
    """What one process has done with keys. A key is its index in the set of secrets."""

    breakpoints: Breakpoints
    secret_set: SecretSet
    seen: set[int] = field(default_factory=set)
    _held: dict[int, int] = field(default_factory=dict)  # by the object that holds it, until that is released
    # For a key that no call releases: the caller's buffer, and the object that was given it.
    _homes: dict[int, frozenset[range]] = field(default_factory=dict)
    _constants: set[int] = field(default_factory=set)

    @classmethod
    def start(cls, tid: int, files: ProcessFiles, modules: ModuleCache, secret_set: SecretSet) -> "KeyUses":
        breakpoints = Breakpoints(files, modules, frozenset(key_functions()), secret_set.not_learned)
        breakpoints.start(tid)
        return cls(breakpoints, secret_set)

    def forked(self, files: ProcessFiles | None) -> "KeyUses":
        copies = set(self.seen), dict(self._held), dict(self._homes), set(self._constants)
        return KeyUses(self.breakpoints.forked(files), self.secret_set, *copies)

    def in_use(self, live_copies: list[tuple[int, range]]) -> set[int]:
        """A key that no call releases is in use while the place from which it came, or to which it went, has it."""
        at_home = {
            key
            for key, copy in live_copies
            if any(home.start < copy.stop and copy.start < home.stop for home in self._homes.get(key, ()))
        }
        return {*self._held.values(), *self._constants, *at_home}

    def handles_signal(self, stop: ptrace.WaitStatus) -> bool:
        if (call := self.breakpoints.call_at(stop)) is None:
            return False
        rule, files = key_functions().get(call.name), self.breakpoints.files
        if files and isinstance(rule, TakesKey):
            self._learn(files, call, rule)
        elif (
            files
            and isinstance(rule, Releases)
            and (not rule.only_from_outside or self._caller(files, call) != call.file)
        ):
            self._held.pop(_argument(files, call, 1), None)
        return True

    def _learn(self, files: ProcessFiles, call: Call, rule: TakesKey) -> None:
        address, size = _value(files, call, rule.key), _size(files, call, rule)
        if not address or not 0 < size <= _LONGEST_KEY or len(value := files.read(address, size)) != size:
            return
        holder = _argument(files, call, rule.holder) if rule.holder else 0
        self._held.pop(holder, None)
        # A library's file has a version in its name, and its hardened copy may not.
        caller = re.sub(r"(?<=\.so)\..*", "", os.path.basename(self._caller(files, call)))
        if (key := self.secret_set.learn(f"{call.name} key from {caller}", value)) is None:
            return
        if key not in self.seen and mapping_at(self.breakpoints.read_only, address):
            self._constants.add(key)
        self.seen.add(key)
        if rule.released_by:
            self._held[holder] = key
        else:
            homes = [range(address, address + size), *([range(holder, holder + _HOLDER_REACH)] if holder else [])]
            self._homes[key] = self._homes.get(key, frozenset()).union(homes)

    def _caller(self, files: ProcessFiles, call: Call) -> str:
        mapping = mapping_at(self.breakpoints.code, files.word(call.registers["rsp"]))
        return mapping.name if mapping else "generated code"


def _argument(files: ProcessFiles, call: Call, position: int) -> int:
    if position <= len(_ARGUMENT_REGISTERS):
        return call.registers[_ARGUMENT_REGISTERS[position - 1]]
    return files.word(call.registers["rsp"] + _WORD * (position - len(_ARGUMENT_REGISTERS)))


def _value(files: ProcessFiles, call: Call, operand: Operand) -> int:
    """0 if a pointer on the way is null or leads nowhere."""
    value = _argument(files, call, operand.argument)
    for offset in operand.offsets:
        value = value and files.word(value + offset)
    return value


def _size(files: ProcessFiles, call: Call, rule: TakesKey) -> int:
    if isinstance(rule.size, int):
        return rule.size
    sizes = ((_value(files, call, each) & _INT) // (8 if each.unit == "bits" else 1) for each in rule.size)
    return next(filter(None, sizes), 0)
