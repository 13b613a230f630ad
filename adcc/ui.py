"""`ti.ui` is out of scope, but for the names of keys: using the rest is an error that says so."""

from adcc.lang.library import gui as _gui
from adcc.lang.library import out_of_scope as _out_of_scope


def __getattr__(name: str) -> object:
    return getattr(_gui.Keys, name) if name in vars(_gui.Keys) and name.isupper() else _absent(name)


_absent = _out_of_scope.members_of("ui", "windows")
