"""Booleans that the tasks of one stage share."""

from adcc.ir.builder import Builder
from adcc.ir.nodes import TRUE, Buffer, Role, Value
from adcc.ir.rewrite import Rewriter
from adcc.ir.types import BOOL


class Flag:
    def __init__(self, name: str) -> None:
        self.cell = Buffer(name, BOOL, (), Role.TEMPORARY)

    def set(self, b: Builder, value: Value = TRUE) -> None:
        b.store(self.cell, (), value)

    def is_set(self, copier: Rewriter) -> Value:
        return copier.b.load(self.cell, ())

    def is_clear(self, copier: Rewriter) -> Value:
        return copier.b.op("not", self.is_set(copier))
