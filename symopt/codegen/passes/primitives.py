"""The graph's elementwise operations in terms of those on which all languages agree."""

from symopt.codegen.ir import values as ir
from symopt.codegen.ir.values import Value


def elementwise(op: str, args: list[Value]) -> Value:
    x, y = args[0], args[-1]
    match op:
        case "where":
            return ir.where(*args)
        case "maximum" | "minimum":
            return ir.COMBINE[op](x, y)
        case "sign":
            return ir.where(x > 0, 1, ir.where(x < 0, -1, x - x))
        case "isfinite":
            return ir.equal(x - x, 0)
        case "mod":  # the result has the sign of the divisor
            rest = ir.apply("fmod", x, y)
            return ir.where(ir.not_equal(rest, 0) & ((rest < 0) ^ (y < 0)), rest + y, rest)
        case "atan2":  # some drivers overflow on the way
            is_large = ir.apply("abs", x) + ir.apply("abs", y) > 1e37
            shrink = ir.where(is_large, ir.const(0.25, x.dtype), 1)
            return ir.apply("atan2", x * shrink, y * shrink)
        case "pow" if x.has_lanes and not y.has_lanes:
            return _power(x, y)
    return ir.apply(op, *args)


def _power(x: Value, exponent: Value) -> Value:
    """The usual exponents avoid `pow`, which is 100 times slower than a product."""
    shortcuts = {
        2: x * x,
        1: x,
        -0.5: ir.apply("div", 1, ir.apply("sqrt", x)),
        0.5: ir.apply("sqrt", x),
    }
    power = ir.apply("pow", x, exponent)
    for number, shortcut in shortcuts.items():
        power = ir.where(ir.equal(exponent, number), shortcut, power)
    return power
