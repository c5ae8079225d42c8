"""Which matrix products are symmetric, so that half of their tiles give the rest."""

from symopt.graph.node import Node


def symmetric_products(nodes: list[Node]) -> set[Node]:
    """Gram matrices, and products of two polynomials of one Gram matrix, since those commute."""
    gram_of: dict[Node, Node] = {}  # for a polynomial: the matrix that it is a polynomial of
    for node in nodes:
        if node.op == "product" and _is_gram(node):
            gram_of[node] = node
        elif gram_of and node.ndim == 2 and (terms := _terms(node)):
            gram = gram_of.get(terms[0])
            if gram is not None and all(gram_of.get(term) is gram for term in terms):
                gram_of[node] = gram
    return {node for node in gram_of if node.op == "product"}


def _is_gram(node: Node) -> bool:
    how, args = node.contraction, node.args
    is_square = len(args) == node.ndim == 2 and how.split == 1 and node.shape[0] == node.shape[1]
    return is_square and args[0] is args[1] and how.left_transposed != how.right_transposed


def _terms(node: Node) -> tuple[Node, ...]:
    """`node` is a polynomial of a matrix if all of these are."""
    match node.op:
        case "add" | "sub" | "neg" | "transpose":
            return node.args
        case "product" if len(node.args) == 2 and node.shape == node.args[0].shape:
            return node.args if node.contraction.split == 1 else ()
        case "mul" if not all(arg.shape for arg in node.args):
            return tuple(arg for arg in node.args if arg.shape)
        case "div" if not node.args[1].shape:
            return node.args[:1]
    return ()
