"""The values that the user gives with `--inputs`, `--arg` and `--seed-grad`."""

import ast
import math
import re
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from adcc.driver.failures import bad_input, nearest
from adcc.ir.diagnostics import Diagnostic, warn
from adcc.ir.types import DType

VALUE_FORMS = "a Python literal, `@file.npy` or `shape:64x64`"


class Shape(NamedTuple):
    """Asks for generated values of this shape."""

    extents: tuple[int, ...]


class Reference(NamedTuple):
    """Names a variable of the file."""

    name: str


@dataclass(frozen=True)
class Given:
    """By the name of a parameter or a field. `from_file` holds the names that only the .npz file gave."""

    values: dict[str, Any] = field(default_factory=dict)
    from_file: frozenset[str] = frozenset()
    seed: int = 0

    def refuse_unknown(self, known: Collection[str]) -> None:
        """An archive may serve several kernels, so a stray name in it only draws a warning."""
        for name in self.values:
            if name not in known:
                remedy = nearest(name, known, f"the names are {', '.join(known)}" if known else "remove it")
                if name not in self.from_file:
                    raise bad_input("unknown-name", f"`--arg {name}` names no parameter or field", remedy)
                message = f"`{name}` in the inputs names no parameter or field"
                warn(Diagnostic("unknown-name", message, None, remedy, "warning"))


def read_given(inputs: str | None, assignments: Sequence[str], seed: int = 0) -> Given:
    """Gradients in the archive are ignored, so that what `run -o` saved can be given back."""
    stored = {name: array for name, array in load_npz(inputs).items() if not name.endswith(".grad")} if inputs else {}
    typed = parse_assignments(assignments, "--arg")
    return Given(stored | typed, frozenset(stored.keys() - typed.keys()), seed)


def parse_assignments(assignments: Sequence[str], option: str) -> dict[str, Any]:
    values = {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not (name and equals and text):
            remedy = f"write NAME=VALUE, where VALUE is {VALUE_FORMS}"
            raise bad_input("bad-value", f"`{option} {assignment}` is not NAME=VALUE", remedy)
        values[name] = _parse_value(text, f"`{option} {name}`")
    return values


def _parse_value(text: str, label: str) -> Any:
    if text.startswith("@"):
        return load_npy(text[1:])
    if text.startswith("shape:"):
        if not re.fullmatch(r"\s*(\d{1,18}(\s*[xX,]\s*\d{1,18})*)?", text[6:], re.ASCII):
            raise bad_input("bad-value", f"{label} has the bad shape `{text[6:]}`", "write, say, `shape:64x64`")
        return Shape(tuple(map(int, re.findall(r"\d+", text))))
    if text.lower().lstrip("+-") in ("inf", "nan") and len(text) < 5:
        return float(text)
    if text in ("true", "false"):
        return text == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if re.fullmatch(r"[^\W\d][\w.\[\]'#]*", text) and not text.endswith((".npy", ".npz")):
            return Reference(text)
        raise bad_input("bad-value", f"{label} has the bad value `{text}`", f"give {VALUE_FORMS}") from None


def load_npy(path: str) -> np.ndarray:
    loaded = _load(path, ".npy", "np.save")
    if isinstance(loaded, dict):
        raise bad_input("bad-array-file", f"{path} is an archive of arrays", f"pass it as `--inputs {path}`")
    return loaded


def load_npz(path: str) -> dict[str, np.ndarray]:
    loaded = _load(path, ".npz", "np.savez")
    if not isinstance(loaded, dict):
        raise bad_input("bad-array-file", f"{path} is one array, with no name", f"pass it as `--arg NAME=@{path}`")
    return loaded


def _load(path: str, kind: str, saver: str) -> np.ndarray | dict[str, np.ndarray]:
    remedy = f"save arrays of numbers with `{saver}`"
    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
            if not file.peek(6).startswith((b"\x93NUMPY", b"PK")):
                raise ValueError("it is not in that format" if file.peek(1) else "it is empty")
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as failure:
        raise bad_input("no-file", f"cannot read {path}: {failure.strerror}", "check the path") from None
    except Exception as failure:  # NumPy, zipfile and zlib each have their own kinds for damaged data
        reason = "it holds Python objects, which adcc never unpickles" if "pickle" in str(failure) else failure
        raise bad_input("bad-array-file", f"cannot read {path} as {kind}: {reason}", remedy) from None
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            holder = f"`{name}` in {path}" if name else path
            raise bad_input("bad-array-file", f"{holder} holds {getattr(array, 'dtype', 'no array')}", remedy)
    return loaded if isinstance(loaded, np.ndarray) else arrays


def as_array(name: str, value: Any, dtype: DType | None = None) -> np.ndarray:
    """Floats are rounded to fit; integers must fit exactly."""
    try:
        array = np.asarray(None if isinstance(value, (Shape, Reference)) else value)
    except ValueError:
        raise bad_input("bad-value", f"the rows given for `{name}` differ in length", "make them equal") from None
    if array.dtype.kind not in "biuf":
        shown = value.name if isinstance(value, Reference) else "a shape" if isinstance(value, Shape) else repr(value)
        raise bad_input("bad-value", f"`{name}` takes numbers, not {shown}", "give a Python literal or `@file.npy`")
    if dtype is None:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy)
    if not dtype.is_float and not np.array_equal(converted, array):
        stray = array[converted != array].flat[0]
        raise bad_input("bad-value", f"`{name}` holds {dtype}, but was given {stray}", f"give values that fit {dtype}")
    return converted


def fitted(name: str, value: Any, dtype: DType, shape: tuple[int, ...]) -> np.ndarray:
    """An array of exactly this shape, from one like it or from one number."""
    array = as_array(name, value, dtype)
    if array.shape != shape and array.ndim and not array.size == math.prod(shape) == 1:
        message = f"`{name}` has the shape {shape}, but was given the shape {array.shape}"
        raise bad_input("shape-mismatch", message, "give an array of that shape, or one number for all elements")
    return np.broadcast_to(array.reshape(shape) if array.ndim else array, shape)
