"""What `so.bind` and `symopt.torch` share: a compiled step on memory that the caller owns."""
