"""The kernel IR: typed values on blocks of elements, and the statements around them."""
