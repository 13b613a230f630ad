"""What native code needs of the interpreter. Unless a comment says otherwise, an object that it returns is new."""

import ctypes
from collections.abc import Callable
from typing import Any

from adcc.runtime.native.words import Foreign, Object, Word, inline

# In bytes from an object's address.
CONTENTS = bytes.__basicsize__ - 1
ITEMS = tuple.__basicsize__
FIRST_FIELD = object.__basicsize__  # a length, a cell's contents, or where a ctypes structure lies
_TYPE = FIRST_FIELD - 8

keep = Foreign("Py_IncRef", "void")
drop = Foreign("Py_DecRef", "void")
pending_error = Foreign("PyErr_Occurred")  # borrowed
clear_error = Foreign("PyErr_Clear", "void")
fetch_error = Foreign("PyErr_Fetch", "void")
normalise_error = Foreign("PyErr_NormalizeException", "void")
enter_interpreter = Foreign("PyGILState_Ensure", "i32")
leave_interpreter = Foreign("PyGILState_Release", "void")
this_thread = Foreign("PyThread_get_thread_ident")
signal_handler = Foreign("PyOS_getsig")
release_lock = Foreign("PyEval_SaveThread")
take_lock = Foreign("PyEval_RestoreThread", "void")
new_bytes = Foreign("PyBytes_FromStringAndSize")
new_int = Foreign("PyLong_FromLongLong")
new_float = Foreign("PyFloat_FromDouble", takes="double")
new_tuple = Foreign("PyTuple_New")
int_value = Foreign("PyLong_AsLongLongAndOverflow")
float_bits = Foreign("PyFloat_AsDouble", "double")
set_item = Foreign("PyTuple_SetItem", "i32")  # takes over the reference
append = Foreign("PyList_Append", "i32")
list_item = Foreign("PyList_GetItem")  # borrowed
dict_item = Foreign("PyDict_GetItem")  # borrowed
untrack = Foreign("PyObject_GC_UnTrack", "void")
attribute = Foreign("PyObject_GetAttr")
subscript = Foreign("PyObject_GetItem")
call_object = Foreign("PyObject_Call")
call_with = Foreign("PyObject_Vectorcall")

_TAKES_TUPLE_AND_KEYWORDS = 3


@inline
def length(sequence: Object) -> Word:
    """Of a list, a tuple or bytes."""
    return (sequence + FIRST_FIELD)[0]


@inline
def type_of(thing: Object) -> Object:
    return (thing + _TYPE)[0]


@inline
def cell_contents(cell: Object) -> Object:
    """Borrowed, or 0."""
    return (cell + FIRST_FIELD)[0]


@inline
def fields_of(structure: Object) -> Word:
    return (structure + FIRST_FIELD)[0]


class _Method(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_size_t), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


def builtin(address: int, name: str) -> Callable[[object], Callable[..., Any]]:
    """For the native `fn(owner, args, kwargs)`: what binds it to an owner. It must outlive all that it binds."""
    method = _Method(name.encode(), address, _TAKES_TUPLE_AND_KEYWORDS, None)
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    bind = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return lambda owner: bind(ctypes.addressof(method), owner, None)


def slot_offset(cls: type, name: str) -> int:
    """Of an attribute in `__slots__`."""
    probe: object = object.__new__(cls)
    setattr(probe, name, marker := object())
    return 8 * list((ctypes.c_size_t * (cls.__basicsize__ // 8)).from_address(id(probe))).index(id(marker))
