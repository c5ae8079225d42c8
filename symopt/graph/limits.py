"""Past these, symopt refuses at once where it would otherwise take minutes, or overflow."""

MOST_ELEMENTS = 1 << 44  # in one tensor: a byte offset into float64 must fit a table entry
MOST_TENSORS = 1_000_000  # variables and inputs of one graph, state included
MOST_OPERATIONS = 20_000  # that one kernel does for each element
MOST_KERNELS = 2_000  # in one step; a driver takes some tenths of a second to build each
