"""The border with sympy, and the printing of a graph as equations."""
