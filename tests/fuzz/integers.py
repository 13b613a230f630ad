"""The language's integers for the oracle: they wrap, and mix by the language's rules. Nothing here comes from adcc."""

import operator


class Integer(int):
    """A plain Python integer stands for a literal."""

    bits, is_signed = 32, True

    def __new__(cls, number=0):
        half = 1 << (cls.bits - 1) if cls.is_signed else 0
        return int.__new__(cls, (int(number) + half) % (1 << cls.bits) - half)

    def __neg__(self):
        return type(self)(-int(self))

    def __abs__(self):
        return type(self)(abs(int(self)))

    def __lshift__(self, count):
        return type(self)(int(self) << int(count) % self.bits)

    def __rshift__(self, count):
        return type(self)(int(self) >> int(count) % self.bits)

    __hash__ = int.__hash__


TYPES = {
    f"{letter}{bits}": type(f"{letter}{bits}", (Integer,), {"bits": bits, "is_signed": letter == "i"})
    for letter in "iu"
    for bits in (8, 16, 32, 64)
}
I32, I64 = TYPES["i32"], TYPES["i64"]


def type_of(number):
    return type(number) if isinstance(number, Integer) else I32 if -(2**31) <= number < 2**31 else I64


def common_type(a, b):
    """The wider type wins, and then the unsigned one."""
    x, y = type_of(a), type_of(b)
    return x if x is y or (x.bits, not x.is_signed) > (y.bits, not y.is_signed) else y


def _method(function, *, reflected=False, compares=False):
    def method(self, other):
        if not isinstance(other, int):
            return NotImplemented
        kind = common_type(self, other)
        a, b = int(self if type(self) is kind else kind(self)), int(other if type(other) is kind else kind(other))
        result = function(b, a) if reflected else function(a, b)
        return result if compares else kind(result)

    return method


for _name in ("add", "sub", "mul", "floordiv", "mod", "and", "or", "xor"):
    setattr(Integer, f"__{_name}__", _method(getattr(operator, f"__{_name}__")))
    setattr(Integer, f"__r{_name}__", _method(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Integer, f"__{_name}__", _method(getattr(operator, _name), compares=True))


def typed_range(*arguments):
    """Its indices have 64 bits if an end does not fit in a signed 32."""
    ends = [type_of(end) for end in arguments[:2]]
    kind = I64 if any(end.bits > 32 or end is TYPES["u32"] for end in ends) else I32
    return [kind(index) for index in range(*map(int, arguments))]
