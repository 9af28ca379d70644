"""Order over the call graph. A component is all the functions that reach each other, or one in no cycle."""

from collections.abc import Callable, Iterable

import networkx

Successors = Callable[[int], Iterable[int]]


def graph_of(roots: Iterable[int], successors: Successors) -> networkx.DiGraph:
    """All that the roots reach. The roots come first, and each node's edges keep their order."""
    graph, nodes = networkx.DiGraph(), list(dict.fromkeys(roots))
    graph.add_nodes_from(nodes)
    for node in nodes:
        for following in successors(node):
            if following not in graph:
                nodes.append(following)
            graph.add_edge(node, following)
    return graph


def callees_first(roots: Iterable[int], successors: Successors) -> list[int]:
    """Each node after all that it reaches, except over the edges that close a cycle."""
    return list(networkx.dfs_postorder_nodes(graph_of(roots, successors)))


def layers(graph: networkx.DiGraph) -> list[list[set[int]]]:
    """The components, grouped so that each reaches only itself and those of earlier groups."""
    condensed = networkx.condensation(graph)
    groups = networkx.topological_generations(condensed.reverse(copy=False))
    return [[condensed.nodes[number]["members"] for number in group] for group in groups]


def components(graph: networkx.DiGraph) -> list[set[int]]:
    """Each component after all that it reaches."""
    return [component for layer in layers(graph) for component in layer]


def reachable(graph: networkx.DiGraph, roots: Iterable[int]) -> set[int]:
    return {node for layer in networkx.bfs_layers(graph, [*roots]) for node in layer}
