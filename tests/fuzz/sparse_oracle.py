"""Sparse layouts for the oracle: a set of active cells for each level, and a dictionary of values for each field."""

import math
from types import SimpleNamespace

import numpy as np


class Node:
    def __init__(self, above=None, kind="dense", factors=()):
        self.kind, self.factors, self.children, self.fields = kind, dict(factors), [], []
        self.path = [*above.path, self] if above else [self]
        axes = sorted({axis for node in self.path for axis in node.factors})
        self.extents = {axis: math.prod(node.factors.get(axis, 1) for node in self.path) for axis in axes}
        self.shape = tuple(self.extents.values())
        self.active = set()  # for a list, all of its cells
        if above:
            above.children.append(self)

    def __getattr__(self, kind):
        return lambda axes, sizes: Node(self, kind, zip(axes, np.broadcast_to(sizes, len(axes)).tolist(), strict=True))

    def place(self, *fields, offset=None):
        for field in fields:
            field.node, field.shape, field.offset = self, self.shape, offset or (0,) * len(self.shape)
            self.fields.append(field)

    def below(self):
        return [self, *(node for child in self.children for node in child.below())]

    def holding(self, outer, cell):
        at = dict(zip(self.extents, cell, strict=True))
        return tuple(at[axis] * extent // self.extents[axis] for axis, extent in outer.extents.items())

    def activate(self, cell):
        for node in self.path:
            at = self.holding(node, cell)
            node.active.update([(*at[:-1], k) for k in range(at[-1] + 1)] if node.kind == "dynamic" else [at])

    def deactivate(self, cell):
        """A bitmasked cell only loses its bit. The lists' axis is always the last."""
        if self.kind == "bitmasked":
            return self.active.discard(cell)
        for node in self.below():
            node.active = {at for at in node.active if node.holding(self, at)[: len(cell)] != cell}
            for field in node.fields:
                field.cells = {at: x for at, x in field.cells.items() if node.holding(self, at)[: len(cell)] != cell}
        return None

    def deactivate_all(self):
        for node in self.below():
            node.active.clear()
            if any(outer.kind in ("pointer", "dynamic") for outer in node.path[len(self.path) - 1 :]):
                for field in node.fields:
                    field.cells.clear()

    def length(self, cell):
        return sum(at[:-1] == cell for at in self.active)

    def append(self, cell, value):
        position = self.length(cell)
        self.fields[0][(*cell, position)] = value
        return position

    def listed(self):
        sparse = [node for node in self.path if node.kind != "dense"]
        return [at for at in np.ndindex(self.shape) if all(self.holding(n, at) in n.active for n in sparse)]

    def __iter__(self):
        return (at[0] if len(at) == 1 else at for at in self.listed())


def _cell(key):
    return tuple(map(int, np.atleast_1d(key)))


class SparseField:
    """`keep` is how it stores a number, and `vector` makes an element of several."""

    def __init__(self, keep, components, vector, bad_index):
        self.keep, self.components, self.vector, self.bad_index, self.cells = keep, components, vector, bad_index, {}

    def _at(self, key):
        at = tuple(index - start for index, start in zip(_cell(key), self.offset, strict=True))
        if not all(0 <= index < size for index, size in zip(at, self.shape, strict=True)):
            raise self.bad_index
        return at

    def __getitem__(self, key):
        zero = self.keep(0j)
        found = self.cells.get(self._at(key), [zero] * self.components or zero)
        return self.vector(found) if self.components else found

    def __setitem__(self, key, value):
        self.node.activate(at := self._at(key))
        self.cells[at] = [self.keep(x) for x in value] if self.components else self.keep(value)

    def _keys(self):
        return [tuple(np.add(at, self.offset).tolist()) for at in self.node.listed()]

    def __iter__(self):
        return (key[0] if len(key) == 1 else key for key in self._keys())

    def fill(self, value):
        for key in self._keys():
            self[key] = [value] * self.components or value

    def to_numpy(self):
        array = np.full(self.shape, self.keep(0j), object)
        for at in self.node.listed():
            array[at] = self[np.add(at, self.offset)]
        return array

    def from_numpy(self, array):
        for key in self._keys():
            self[key] = array[self._at(key)]


def names():
    """What `ti` gains, for one program."""
    return SimpleNamespace(
        root=Node(),
        i=(0,),
        j=(1,),
        k=(2,),
        ij=(0, 1),
        activate=lambda node, key: node.activate(_cell(key)),
        deactivate=lambda node, key: node.deactivate(_cell(key)),
        is_active=lambda node, key: int(_cell(key) in node.active),
        length=lambda node, key: node.length(_cell(key)),
        append=lambda node, key, value: node.append(_cell(key), value),
        static=lambda value: value,
    )
