"""The report page's graph of kernels and fields, as SVG."""

import unicodedata
from collections.abc import Hashable, Sequence
from html import escape
from itertools import pairwise

from adcc.check.report import Finding, Flow, FlowNode, counted
from adcc.cli.gradcheck_charts import figure, shortened, svg
from adcc.cli.gradcheck_layout import Layout, Link

_NODE_HEIGHT, _LETTER, _PADDING, _HEAD = 22, 7.3, 11, 6
_MOST_NODES = 200


def graph(flow: Flow, findings: Sequence[Finding]) -> str:
    nodes = list(dict.fromkeys(node for edge in flow.edges for node in edge))
    if len(nodes) > _MOST_NODES:
        return f'<p class="dim">There are {len(nodes):,} kernels and fields, which is too many to draw.</p>'
    if not nodes:
        return ""
    drawing = _Drawing(flow, nodes, findings)
    caption = (
        "Boxes are kernels, and rounded ones are fields. Arrows follow the data."
        f" {'The gradient goes back along the blue ones.' if flow.path else 'None leads from an input to a result.'}"
    )
    caption += " A dashed box is a custom gradient." * any(node.kind == "custom" for node in nodes)
    caption += " A finding is named in the kernel that it blames." * bool(drawing.blamed)
    return figure(drawing.html(), caption, "graph")


class _Drawing:
    def __init__(self, flow: Flow, nodes: Sequence[FlowNode], findings: Sequence[Finding]) -> None:
        self._flow, self._nodes = flow, nodes
        self._on_path = {node for edge in flow.path for node in edge}
        works = flow.parts | {node.name: node for node in flow.calls}
        self.blamed = {works[found.kernel]: found for found in reversed(findings) if found.kernel in works}
        self._layout = Layout(flow, self._width)
        self._across = round(max(x + self._layout.extent(stop) / 2 for stop, x in self._layout.x.items()))
        self._pitch = min(max(self._across // 11, 52), 90)  # in a wide graph, lines need height to cross it
        self._ports = self._assign_ports()

    def html(self) -> str:
        layout = self._layout
        links = sorted(layout.routes, key=lambda link: link.is_on_path)
        height = max(layout.row.values()) * self._pitch + _NODE_HEIGHT + 4
        picture = svg(self._across, height, [*map(self._line, links), *map(self._node, self._nodes)])
        # It shrinks to fit while it can be read, and then scrolls.
        return f'<div class="scrolls"><div style="min-width: {self._across * 3 // 4}px">{picture}</div></div>'

    def _remark(self, node: FlowNode) -> str:
        flow, calls = self._flow, self._flow.calls.get(node, 1)
        words = ["input"] * (node in flow.inputs) + ["result"] * (node in flow.results)
        words += [f"\N{MULTIPLICATION SIGN}{calls:,}"] * (calls > 1)
        words += [self.blamed[node].kind] if node in self.blamed else []
        return "".join(f" {word}" for word in words)

    def _width(self, node: FlowNode) -> float:
        text = shortened(node.name) + self._remark(node)
        return _LETTER * sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text) + 2 * _PADDING

    def _y(self, stop: Hashable) -> float:
        return self._layout.row[stop] * self._pitch + _NODE_HEIGHT / 2 + 2

    def _node(self, node: FlowNode) -> str:
        x, y, width = self._layout.x[node], self._y(node), self._width(node)
        state = self.blamed[node].level if node in self.blamed else "on" if node in self._on_path else "off"
        calls = f", {counted(self._flow.calls[node], 'call')}" if node in self._flow.calls else ""
        return (
            f'<g class="node {node.kind} {escape(state)}"><title>{escape(node.name)}{calls}</title>'
            f'<rect x="{x - width / 2:.1f}" y="{y - _NODE_HEIGHT / 2}" width="{width:.1f}" height="{_NODE_HEIGHT}"'
            f' rx="{_NODE_HEIGHT / 2 if node.kind == "field" else 2}"/><text x="{x}" y="{y + 4}" text-anchor="middle">'
            f"{escape(shortened(node.name))}<tspan>{escape(self._remark(node))}</tspan></text></g>"
        )

    def _assign_ports(self) -> dict[tuple[Hashable, Hashable, str], float]:
        """Spreads the lines at a node along its edge. A line is known by the node, its next stop and its way."""
        sides: dict[tuple[FlowNode, int], dict[tuple[Hashable, str], None]] = {}
        for link, route in self._layout.routes.items():
            for node, towards in ((link.field, route[1]), (link.work, route[-2])):
                sides.setdefault((node, self._layout.row[towards]), {})[towards, link.way] = None
        ports: dict[tuple[Hashable, Hashable, str], float] = {}
        for (node, _), lines in sides.items():
            gap = min((self._width(node) - _PADDING) / len(lines), 14)
            for k, (towards, way) in enumerate(sorted(lines, key=lambda line: self._layout.x[line[0]])):
                ports[node, towards, way] = round(self._layout.x[node] + gap * (k - (len(lines) - 1) / 2), 1)
        return ports

    def _line(self, link: Link) -> str:
        route = self._layout.routes[link]
        xs = [self._layout.x[stop] for stop in route]
        xs[0], xs[-1] = self._ports[link.field, route[1], link.way], self._ports[link.work, route[-2], link.way]
        down = 1 if self._y(link.work) > self._y(link.field) else -1
        half, head = down * _NODE_HEIGHT / 2, down * _HEAD
        start, end = self._y(link.field) + half, self._y(link.work) - half
        ys = [(self._y(a) + half, self._y(b) - half) for a, b in pairwise(route)]
        heads = []
        if link.way != "reads":
            heads.append(f"M{xs[0]} {start}l-3.5 {head}h7z")
            ys[0] = start + head, ys[0][1]
        if link.way != "writes":
            heads.append(f"M{xs[-1]} {end}l-3.5 {-head}h7z")
            ys[-1] = ys[-1][0], end - head
        curves = (
            f"V{top}C{a} {(top + bottom) / 2} {b} {(top + bottom) / 2} {b} {bottom}"
            for (a, b), (top, bottom) in zip(pairwise(xs), ys, strict=True)
        )
        title = f"{link.work.name} {'reads and writes' if link.way == 'both' else link.way} {link.field.name}"
        return (
            f'<g class="link {"on" if link.is_on_path else "off"}"><title>{escape(title)}</title>'
            f'<path d="M{xs[0]} {ys[0][0]}{"".join(curves)}"/><path class="head" d="{"".join(heads)}"/></g>'
        )
