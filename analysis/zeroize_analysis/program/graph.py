"""Order over the call graph."""

from collections.abc import Callable, Iterable, Iterator


def callees_first(roots: Iterable[int], successors: Callable[[int], Iterable[int]]) -> list[int]:
    """Each node after all that it reaches, except over the edges that close a cycle."""
    order, seen = [], set()
    stack: list[tuple[int | None, Iterator[int]]] = [(None, iter(roots))]
    while stack:
        node, rest = stack[-1]
        following = next((candidate for candidate in rest if candidate not in seen), None)
        if following is not None:
            seen.add(following)
            stack.append((following, iter(successors(following))))
        elif stack.pop() and node is not None:
            order.append(node)
    return order
