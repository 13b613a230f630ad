"""What kernel files import: fields, decorators, the tape and the library. Internal, but for the paths of Taichi's."""

import functools
from typing import TYPE_CHECKING

from adcc._paths import member

if not TYPE_CHECKING:
    __getattr__ = functools.partial(member, __name__)
