"""`ti.graph` is out of scope: using any of it is an error that says so."""

from adcc.lang.library import out_of_scope as _out_of_scope

__getattr__ = _out_of_scope.members_of("graph", "compute graphs and ahead-of-time modules")
