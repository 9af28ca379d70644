"""Linear sums of unknown integers, statements about them, and z3 to decide those.

A register holds a sum modulo 2**64. Rounding, shifts and overflow are all floor divisions, each of which becomes one
more unknown. z3 decides such statements in about a millisecond, where bit vectors would take it a hundred.
"""

import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import NamedTuple

import z3

WORD = 1 << 64
# In z3's own units, so that a slow machine gives the same answer.
_EFFORT = 20_000_000
# A question takes milliseconds, but now and then z3 strays for minutes. Asked afresh with another seed, it does not.
_PATIENCE = (1000, 1000, 1000, 2000, 4000, 8000, 16_000, 120_000)
_QUESTIONS_A_SOLVER = 100  # z3 slows down with each one that it has answered


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    low: int
    high: int
    is_secret: bool = False
    parts: frozenset["Variable"] = frozenset()  # those that its definition mentions, and theirs
    definition: str = field(default="", repr=False)
    serial: int = 0  # counts those that a path has brought in as it ran


class Sum:
    __slots__ = ("_hash", "constant", "terms")

    def __init__(self, constant: int = 0, terms: dict[Variable, int] | None = None) -> None:
        self.constant, self.terms, self._hash = constant, terms or {}, 0

    def __add__(self, other: "Sum | int") -> "Sum":
        if isinstance(other, int):
            return Sum(self.constant + other, self.terms)
        terms = dict(self.terms)
        for variable, factor in other.terms.items():
            if total := terms.pop(variable, 0) + factor:
                terms[variable] = total
        return Sum(self.constant + other.constant, terms)

    def __sub__(self, other: "Sum | int") -> "Sum":
        if isinstance(other, Sum) and other.terms == self.terms:
            return Sum(self.constant - other.constant)
        return self + other * -1

    def __mul__(self, factor: int) -> "Sum":
        return Sum(self.constant * factor, {v: own * factor for v, own in self.terms.items()} if factor else None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sum) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        self._hash = self._hash or hash((self.constant, frozenset(self.terms.items())))
        return self._hash

    def __repr__(self) -> str:
        products = sorted(
            v.name if factor == 1 else f"(* {_number(factor)} {v.name})" for v, factor in self.terms.items()
        )
        return f"(+ {_number(self.constant)} {' '.join(products)})" if products else _number(self.constant)

    @property
    def bounds(self) -> tuple[int, int]:
        low = high = self.constant
        for variable, factor in self.terms.items():
            low += factor * (variable.low if factor > 0 else variable.high)
            high += factor * (variable.high if factor > 0 else variable.low)
        return low, high

    @property
    def variables(self) -> frozenset[Variable]:
        return frozenset(self.terms).union(*(variable.parts for variable in self.terms))

    @property
    def is_secret(self) -> bool:
        return any(variable.is_secret for variable in self.terms)


ZERO = Sum()


class Statement(NamedTuple):
    text: str  # in SMT-LIB
    variables: frozenset[Variable] = frozenset()

    @property
    def is_secret(self) -> bool:
        return any(variable.is_secret for variable in self.variables)


TRUE, FALSE = Statement("true"), Statement("false")


def _number(value: int) -> str:
    return str(value) if value >= 0 else f"(- {-value})"


_NAMES = map("v{}".format, count())


@cache
def unknown(key: object, low: int = 0, high: int = WORD - 1, is_secret: bool = False) -> Sum:
    """The same arguments give the same unknown, so that z3 is asked each question once."""
    variable = Variable(next(_NAMES), low, high, is_secret, serial=key if isinstance(key, int) else 0)
    return Sum(low) if low == high else Sum(0, {variable: 1})


def at_least(left: Sum, right: Sum | int) -> Statement:
    difference = left - right
    if not difference.terms:
        return TRUE if difference.constant >= 0 else FALSE
    return _not_negative(difference)


@cache
def _not_negative(value: Sum) -> Statement:
    low, high = value.bounds
    if low >= 0 or high < 0:
        return TRUE if low >= 0 else FALSE
    return Statement(f"(>= {value} 0)", value.variables)


@cache
def equal(left: Sum, right: Sum | int) -> Statement:
    return every(at_least(left, right), at_least(ZERO, left - right))


@cache
def within(value: Sum, low: Sum, high: Sum) -> Statement:
    """`high` is excluded."""
    return every(at_least(value, low), at_least(high - 1, value))


@cache
def negation(statement: Statement) -> Statement:
    if not statement.variables:
        return FALSE if statement == TRUE else TRUE
    return Statement(f"(not {statement.text})", statement.variables)


@cache
def every(*statements: Statement) -> Statement:
    return _joined("and", statements, TRUE, FALSE)


@cache
def either(*statements: Statement) -> Statement:
    return _joined("or", statements, FALSE, TRUE)


def _joined(word: str, statements: Iterable[Statement], neutral: Statement, decisive: Statement) -> Statement:
    rest = [each for each in statements if each != neutral]
    if decisive in rest:
        return decisive
    if len(rest) < 2:
        return rest[0] if rest else neutral
    variables = frozenset[Variable]().union(*(each.variables for each in rest))
    return Statement(f"({word} {' '.join(each.text for each in rest)})", variables)


@cache
def quotient(value: Sum, divisor: int) -> Sum:
    """Rounded down."""
    whole = Sum(value.constant // divisor, {v: f // divisor for v, f in value.terms.items() if f % divisor == 0})
    rest = value - whole * divisor
    low, high = rest.bounds
    return whole + (low // divisor if low // divisor == high // divisor else _divided(rest, divisor))


@cache
def _divided(value: Sum, divisor: int) -> Sum:
    name, (low, high) = next(_NAMES), value.bounds
    definition = f"(<= (* {divisor} {name}) {value} (+ (* {divisor} {name}) {divisor - 1}))"
    return Sum(0, {Variable(name, low // divisor, high // divisor, value.is_secret, value.variables, definition): 1})


@cache
def remainder(value: Sum, divisor: int) -> Sum:
    rest = value - quotient(value, divisor) * divisor
    low, high = rest.bounds
    if low >= 0 and high < divisor:
        return rest
    name = next(_NAMES)
    return Sum(0, {Variable(name, 0, divisor - 1, rest.is_secret, rest.variables, f"(= {name} {rest})"): 1})


@cache
def choice(condition: Statement, then: Sum, otherwise: Sum) -> Sum:
    if not condition.variables:
        return then if condition == TRUE else otherwise
    name, parts = next(_NAMES), condition.variables | then.variables | otherwise.variables
    low, high = min(then.bounds[0], otherwise.bounds[0]), max(then.bounds[1], otherwise.bounds[1])
    definition = f"(= {name} (ite {condition.text} {then} {otherwise}))"
    return Sum(0, {Variable(name, low, high, any(part.is_secret for part in parts), parts, definition): 1})


class Solver:
    def __init__(self) -> None:
        self._context, self._lock, self._asked = z3.Context(), threading.Lock(), 0
        # By claim: sets of facts from which it follows, and sets from which it does not.
        self._enough = defaultdict[Statement, list[frozenset[Statement]]](list)
        self._too_few = defaultdict[Statement, list[frozenset[Statement]]](list)

    def proves(self, facts: frozenset[Statement], claim: Statement) -> bool:
        """False also where z3 gives up."""
        if not claim.variables:
            return claim == TRUE
        if any(enough <= facts for enough in self._enough[claim]):
            return True
        if facts in self._too_few[claim]:
            return False
        chosen = _bearing_on(claim, facts)
        if not any(chosen <= too_few for too_few in self._too_few[claim]):
            with self._lock:
                core = self._needed(sorted(chosen), claim)
            if core is not None:
                self._enough[claim].append(core)
                return True
        self._too_few[claim].append(facts)
        return False

    def _needed(self, facts: list[Statement], claim: Statement) -> frozenset[Statement] | None:
        """The facts that z3 needs to prove the claim."""
        variables = claim.variables.union(*(fact.variables for fact in facts))
        lines = sorted(map(_declaration, variables))
        lines += sorted(f"(assert {variable.definition})" for variable in variables if variable.definition)
        lines += [f"(assert (! {fact.text} :named f{number}))" for number, fact in enumerate(facts)]
        question = f"(push){''.join(lines)}(assert (not {claim.text}))(check-sat)"
        for attempt, milliseconds in enumerate(_PATIENCE):
            if attempt or self._asked % _QUESTIONS_A_SOLVER == 0:
                self._start(attempt, milliseconds)
            self._asked += 1
            try:
                answer = self._ask(question)
                if answer == "unsat":
                    return frozenset(facts[int(name[1:])] for name in self._ask("(get-unsat-core)").strip("()").split())
            finally:
                self._ask("(pop)")
            if answer == "sat":
                break
        return None

    def _start(self, seed: int, milliseconds: int) -> None:
        options = (
            f"(set-option :rlimit {_EFFORT})(set-option :random-seed {seed})(set-option :produce-unsat-cores true)"
        )
        self._ask(f"(reset){options}(set-option :timeout {milliseconds})(set-logic QF_LIA)")
        self._asked = -1 if seed else 0  # a retry has the solver to itself

    def _ask(self, script: str) -> str:
        return str(z3.Z3_eval_smtlib2_string(self._context.ref(), script)).strip()


@cache
def _declaration(variable: Variable) -> str:
    name = variable.name
    return f"(declare-const {name} Int)(assert (<= {_number(variable.low)} {name} {_number(variable.high)}))"


@cache
def shared_solver() -> Solver:
    """Libraries that were hardened alike raise the same questions."""
    return Solver()


def _bearing_on(claim: Statement, facts: Iterable[Statement]) -> frozenset[Statement]:
    """Leaving a fact out can only make a proof fail."""
    variables, rest, chosen = set(claim.variables), set(facts), set[Statement]()
    while found := {fact for fact in rest if not variables.isdisjoint(fact.variables)}:
        variables.update(*(fact.variables for fact in found))
        chosen |= found
        rest -= found
    return frozenset(chosen)
