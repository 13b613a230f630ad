"""Places a graph of kernels and fields in rows, with the data going down, after Sugiyama's method."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, pairwise
from statistics import fmean
from typing import NamedTuple

from adcc.check.report import Flow, FlowNode

_FULLEST_ROW = 600  # in pixels; further nodes go to another row
_NODE_GAP, _LINE_GAP = 20, 14
_STIFFNESS = 8  # of long lines: nodes give way to them
_SWEEPS = 12


class Link(NamedTuple):
    """Between a field and a kernel. `way` is reads, writes or both."""

    field: FlowNode
    work: FlowNode
    way: str
    is_on_path: bool


class _Bend(NamedTuple):
    """Where lines cross a row. Those of one field that look alike run together, so that they make one line."""

    field: FlowNode
    way: str
    is_on_path: bool
    row: int


class Layout:
    """`x` has the middles. A link's route starts at its field, and has a stop in each row up to its kernel."""

    def __init__(self, flow: Flow, width: Callable[[FlowNode], float]) -> None:
        self._width = width
        self.row: dict[Hashable, int] = {}
        self._assign_rows(flow)
        self.routes = {link: self._route(link) for link in _links(flow)}
        self.x = dict.fromkeys(self.row, 0.0)
        self._spread()

    def extent(self, stop: Hashable) -> float:
        return self._width(stop) + _NODE_GAP if isinstance(stop, FlowNode) else _LINE_GAP

    def _assign_rows(self, flow: Flow) -> None:
        """Kernels take odd rows, in order. A field lies below all that write it before it is first read."""
        reads, writes = defaultdict[FlowNode, list[FlowNode]](list), defaultdict[FlowNode, list[FlowNode]](list)
        for start, end in flow.edges:
            (reads[end] if start.kind == "field" else writes[start]).append(start if start.kind == "field" else end)
        ready: dict[FlowNode, int] = {}  # the row below each field's last writer
        filled = Counter[int]()

        def place(node: FlowNode, row: int, onward: int) -> int:
            while node not in self.row and filled[row] > _FULLEST_ROW:
                row += onward
            if node not in self.row:
                filled[row] += round(self.extent(node))
            return self.row.setdefault(node, row)

        for work in dict.fromkeys(end if start.kind == "field" else start for start, end in flow.edges):
            below = [place(field, ready[field], 2) for field in reads[work] if field in ready]
            below += [max(self.row.get(field, 0), ready.get(field, 0)) for field in reads[work]]
            row = place(work, max(below, default=0) + 1, 2)
            for field in reads[work]:
                place(field, row - 1, -2)
            for field in writes[work]:
                ready[field] = max(ready.get(field, 0), row + 1)
        for field, row in ready.items():
            place(field, row, 2)
        taken = {row: number for number, row in enumerate(sorted(set(self.row.values())))}
        self.row = {node: taken[row] for node, row in self.row.items()}

    def _route(self, link: Link) -> list[Hashable]:
        start, end = self.row[link.field], self.row[link.work]
        rows = range(start, end, 1 if start < end else -1)[1:]
        bends = [_Bend(link.field, link.way, link.is_on_path, row) for row in rows]
        self.row.update({bend: bend.row for bend in bends})
        return [link.field, *bends, link.work]

    def _spread(self) -> None:
        """Sweeps down and up, moving each stop towards its neighbours: first the previous row's, in the end all."""
        neighbours = defaultdict[Hashable, dict[Hashable, None]](dict)
        for a, b in (pair for route in self.routes.values() for pair in pairwise(route)):
            neighbours[a][b] = neighbours[b][a] = None
        rows: list[list[Hashable]] = [[] for _ in range(max(self.row.values()) + 1)]
        for stop, number in self.row.items():
            rows[number].append(stop)
        for sweep in range(2 * _SWEEPS):
            onward = -1 if sweep % 2 else 1
            for row in rows[::onward]:
                wanted = {}
                for stop in row:
                    near = [n for n in neighbours[stop] if sweep >= _SWEEPS or self.row[stop] - self.row[n] == onward]
                    pulls = [_weight(n) if isinstance(stop, _Bend) else 1 for n in near]
                    wanted[stop] = fmean([self.x[n] for n in near], pulls) if near else self.x[stop]
                row.sort(key=wanted.__getitem__)
                self._move_apart(row, wanted)
        left = min(x - self.extent(stop) / 2 for stop, x in self.x.items())
        self.x = {stop: round(x - left, 1) for stop, x in self.x.items()}

    def _move_apart(self, row: Sequence[Hashable], wanted: dict[Hashable, float]) -> None:
        """To the nearest places, in this order, at which nothing overlaps. Neighbours that collide move as one."""
        ends = accumulate(map(self.extent, row))
        offsets = {stop: end - self.extent(stop) / 2 for stop, end in zip(row, ends, strict=True)}

        def shift(group: list[Hashable]) -> float:
            return fmean([wanted[stop] - offsets[stop] for stop in group], [*map(_weight, group)])

        groups: list[list[Hashable]] = []
        for stop in row:
            groups.append([stop])
            while len(groups) > 1 and shift(groups[-2]) > shift(groups[-1]):
                groups[-2:] = [groups[-2] + groups[-1]]
        for group, start in zip(groups, map(shift, groups), strict=True):
            self.x.update({stop: start + offsets[stop] for stop in group})


def _weight(stop: Hashable) -> int:
    return _STIFFNESS if isinstance(stop, _Bend) else 1


def _links(flow: Flow) -> list[Link]:
    edges, links = set(flow.edges), dict[Link, None]()
    for start, end in flow.edges:
        field, work, way = (start, end, "reads") if start.kind == "field" else (end, start, "writes")
        is_on_path = (start, end) in flow.path
        is_mutual = (end, start) in edges and is_on_path == ((end, start) in flow.path)
        links[Link(field, work, "both" if is_mutual else way, is_on_path)] = None
    return list(links)
