"""The built-in stages of a chain: gradient transforms, and averages of the weights."""
