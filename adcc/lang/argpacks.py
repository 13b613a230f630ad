"""`ti.types.argpack`: named arguments that travel together, arrays among them."""

from typing import Any

from adcc.ir.types import F32, I32
from adcc.lang.dtypes import ArgumentError
from adcc.lang.structs import Struct, StructType, make_struct
from adcc.parse.annotations import CompoundType, scalar_type
from adcc.parse.trace import error


class ArgPackType:
    def __init__(self, members: dict[str, Any]) -> None:
        self.members = members

    def __call__(self, /, *args: Any, **kwargs: Any) -> Struct:
        """From its members, in order or by name. Numbers that are left out are zero."""
        given = dict(zip(self.members, args, strict=False)) | kwargs
        zeros = {
            name: kind() if isinstance(kind, CompoundType) and callable(kind) else 0
            for name, kind in self.members.items()
            if _is_data(kind)
        }
        if len(given) != len(args) + len(kwargs) or (zeros | given).keys() != self.members.keys():
            message = f"this argpack takes ({', '.join(self.members)}), but is given ({', '.join(given)})"
            raise error("bad-arguments", message, "give each of its arrays, and nothing twice", ArgumentError)
        return make_struct({name: (zeros | given)[name] for name in self.members}, {})


def _is_data(kind: Any) -> bool:
    return isinstance(kind, CompoundType) or scalar_type(kind, F32, I32) is not None


def argpack(**members: Any) -> Any:
    """One of numbers alone is a struct type."""
    return StructType(members) if all(map(_is_data, members.values())) else ArgPackType(members)
