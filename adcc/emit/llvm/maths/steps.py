"""Steps that several formulas share."""

from collections.abc import Mapping, Sequence

from adcc.emit.llvm.maths.writer import Operand, Value, intrinsic, listed, select


def mul_add(a: Value, b: Operand, c: Operand) -> Value:
    """a * b + c, with one rounding or two as the processor prefers."""
    return intrinsic("fmuladd", a, b, c)


def polynomial(x: Value, table: Mapping[int, Sequence[float]]) -> Value:
    *lower, highest = table[x.bits]
    total = x.like(highest)
    for coefficient in reversed(lower):
        total = mul_add(total, x, coefficient)
    return total


def odd_series(x: Value, square: Value, table: Mapping[int, Sequence[float]]) -> Value:
    """x + x^3 P(x^2)."""
    return mul_add(x * square, polynomial(square, table), x)


def nearest_integer(x: Value, factor: Operand, offset: int = 0) -> tuple[Value, Value]:
    """The integer n nearest to x * factor, as a float and as an integer whose low bits are those of n + offset.

    Adding a number so large that its last place is 1 does the rounding; SSE2 has no instruction for it.
    """
    large = 1.5 * 2.0**x.fraction_bits + offset
    shifted = mul_add(x, factor, large)
    return shifted - large, shifted.as_int()


def at_most(x: Value, limit: float) -> Value:
    """Keeps NaN."""
    return select(x > limit, limit, x)


def at_least(x: Value, limit: float) -> Value:
    """Keeps NaN."""
    return select(x < limit, limit, x)


def leading(x: Value, bits: int) -> Value:
    """x cut to its first `bits` significant bits, so that products with it are exact."""
    return (x.as_int() & -(1 << (x.fraction_bits + 1 - bits))).as_float()


def exact_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    """The rounded sum and its rounding error."""
    total = larger + smaller
    return total, (larger - total) + smaller


def flip_sign(x: Value, flags: Value) -> Value:
    """-x where the integer `flags` has its top bit set, and x elsewhere."""
    return (x.as_int() ^ (flags & -(1 << (x.bits - 1)))).as_float()


def libm_where(rare: Value, name: str, arguments: Sequence[Value], usual: Value) -> Value:
    """`usual`, except in the `rare` lanes, which go one at a time to the C library's function."""
    function, mask_kind = usual.function, f"i{usual.function.lanes}"
    helper = _libm_helper(name, arguments)
    mask = function.emit(mask_kind, f"bitcast {rare.typed} to {mask_kind}").name
    any_rare = function.emit("i1", f"icmp ne {mask_kind} {mask}, 0").name
    before = function.block
    function.lines.append(f"  br i1 {any_rare}, label %{before}.rare, label %{before}.joined")
    function.start_block(f"{before}.rare")
    call = f"call {usual.type} @{helper}({mask_kind} {mask}, {listed([usual, *arguments])})"
    mended = function.emit(usual.kind, call)
    function.lines.append(f"  br label %{before}.joined")
    function.start_block(f"{before}.joined")
    return function.emit(usual.kind, f"phi {usual.type} [{usual.name}, %{before}], [{mended.name}, %{before}.rare]")


def _libm_helper(name: str, arguments: Sequence[Value]) -> str:
    first = arguments[0]
    function, vector = first.function, first.type
    scalar, mask = function.scalar_type(first.kind), f"i{function.lanes}"
    symbol = name + ("f" if first.bits == 32 else "")
    helper = f"adcc.libm.{name}.{first.kind}x{function.lanes}"
    numbers = range(len(arguments))
    parameters = ", ".join(f"{vector} %all{k}" for k in numbers)
    if function.lanes == 1:
        body = f"  %result = call {scalar} @{symbol}({parameters})"
    else:
        picks = "\n".join(f"  %one{k} = extractelement {vector} %all{k}, {mask} %lane" for k in numbers)
        function.needs[f"llvm.cttz.{mask}"] = f"declare {mask} @llvm.cttz.{mask}({mask}, i1)"
        body = f"""entry:
  br label %next
next:
  %left = phi {mask} [%mask, %entry], [%rest, %next]
  %so_far = phi {vector} [%usual, %entry], [%result, %next]
  %lane = call {mask} @llvm.cttz.{mask}({mask} %left, i1 true)
{picks}
  %answer = call {scalar} @{symbol}({", ".join(f"{scalar} %one{k}" for k in numbers)})
  %result = insertelement {vector} %so_far, {scalar} %answer, {mask} %lane
  %below = sub {mask} %left, 1
  %rest = and {mask} %left, %below
  %more = icmp ne {mask} %rest, 0
  br i1 %more, label %next, label %done
done:"""
    head = f"define internal {vector} @{helper}({mask} %mask, {vector} %usual, {parameters}) cold noinline nounwind"
    function.needs[symbol] = f"declare {scalar} @{symbol}({', '.join(scalar for _ in numbers)})"
    function.needs[helper] = f"{head} {{\n{body}\n  ret {vector} %result\n}}"
    return helper
