"""Finds in the text of headers the functions whose result a macro may change. A compiler sees only one branch."""

import re
from collections import defaultdict
from collections.abc import Iterable

_Words = tuple[str, ...]
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_DIRECTIVE = re.compile(r"(?m)^[ \t]*#.*")
_MACRO = re.compile(r"(?m)^[ \t]*#[ \t]*define[ \t]+(\w+)[ \t]+([^(\n]*)$")
_TOKEN = re.compile(r"\w+|[*(=]")
_INTEGERS = ("char", "short", "int", "long", "signed", "unsigned", "bool", "_Bool", "enum")
_KINDS = dict.fromkeys(_INTEGERS, "integer") | {"void": "void", "float": "float", "double": "float", "__int128": "pair"}
_MOST_ALIASES = 4


def with_several_results(texts: Iterable[bytes]) -> set[str]:
    """Every branch of each `#if` is read, and the words before a function's name are taken as its result."""
    text = _COMMENT.sub(" ", b"\n".join(texts).decode(errors="replace").replace("\\\n", " "))
    meanings, results = defaultdict[str, set[_Words]](set), defaultdict[str, set[_Words]](set)
    for name, body in _MACRO.findall(text):
        meanings[name].add(_words(body))
    statements = re.split(r"[;{}]", _DIRECTIVE.sub(" ", text))
    for words in (_words(each.partition("(")[0]) for each in statements if "(" in each):
        if words[1:] and words[0] not in ("return", "typedef", "else") and "=" not in words:
            results[words[-1]].add(words[:-1])
    for words in map(_words, statements):
        if words[:1] == ("typedef",) and "(" not in words:
            meanings[words[-1]].add(words[1:-1])

    def kinds(words: _Words, depth: int = 0) -> set[str]:
        """Where it may be returned. What is no type, such as a macro for exporting, adds nothing."""
        if "*" in words:
            return {"integer"}
        found = {_KINDS[word] for word in words if word in _KINDS}
        found |= {"x87"} if {"long", "double"} <= {*words} else set()
        found -= {"integer", "float"} if "x87" in found else set()
        found |= {" ".join(words[words.index(word) :][:2]) for word in ("struct", "union") if word in words}
        inner = (meaning for word in words for meaning in meanings.get(word, ())) if depth < _MOST_ALIASES else ()
        return found.union(*(kinds(meaning, depth + 1) for meaning in inner))

    possible = {name: {frozenset(kinds(words)) for words in spellings} for name, spellings in results.items()}
    names = {name for name, found in possible.items() if len(found) > 1 or any(len(each) > 1 for each in found)}
    return names.union(*(renamed for name in names for renamed in meanings.get(name, ())))


def _words(text: str) -> _Words:
    return tuple(_TOKEN.findall(text))
