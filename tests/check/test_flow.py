"""The gradient's norm over a tape and its path, and how the report page draws them."""

import math
import re
from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pytest

import adcc as ti
from adcc.check.flow import trace_flow
from adcc.check.replay.history import History
from adcc.check.replay.inputs import find_inputs
from adcc.check.replay.replica import Replica
from adcc.check.report import Flow, FlowNode, finding
from adcc.cli.gradcheck_graph import graph
from adcc.cli.gradcheck_norms import norm_chart
from adcc.ir.nodes import GRAD
from tests.support import field


def flow_of(run, loss, **fields):
    history = History()
    names = {one._storage: name for name, one in (fields | {"loss": loss}).items()}
    history.name_of = lambda storage: names.get(storage, "")
    with history.recorder.opened():
        run()
    loss._storage.channel(GRAD)[...] = 1
    history.finish(loss._storage)
    replica = Replica(history, wide=False)
    return trace_flow(replica, find_inputs(replica, loss._storage, None))


def named(edges):
    return {f"{start.name}>{end.name}" for start, end in edges}


def test_with_a_time_axis_the_norm_is_of_the_slice_that_flows():
    """Sums leave their gradients behind, and the rate's only grows: neither may hide that the state's vanishes."""
    steps = 600
    x, rate, loss = field(np.zeros((steps + 1, 4))), field(0.5), field(0.0)

    @ti.kernel
    def step(t: int):
        for i in range(4):
            x[t + 1, i] += rate[None] * (x[t, i] + 1)

    @ti.kernel
    def total():
        for i in range(4):
            loss[None] += x[steps, i]

    flow = flow_of(lambda: ([step(t) for t in range(steps)], total()), loss, x=x, rate=rate)
    numbers, norms = np.array(flow.norms["x"]).T
    assert flow.steps == steps + 1 and 50 < len(numbers) <= 101 and (numbers[0], numbers[-1]) == (0, steps)
    np.testing.assert_allclose(norms, 2 * 0.5 ** (steps - numbers))


@pytest.mark.parametrize("is_custom", [False, True])
def test_stepping_in_place(is_custom):
    x, loss = field([1.0]), field(0.0)

    @ti.kernel
    def triple():
        x[0] *= 3

    @ti.kernel
    def total():
        loss[None] += x[0]

    @ti.ad.grad_replaced
    def step():
        triple()

    @ti.ad.grad_for(step)
    def step_back():
        x.grad[0] *= 3

    flow = flow_of(lambda: ([step() if is_custom else triple() for _ in range(3)], total()), loss, x=x)
    assert flow.norms == {"x": [(0, 27), (1, 9), (2, 3), (3, 1)], "loss": [(4, 1)]}
    assert flow.calls[FlowNode("step", "custom") if is_custom else FlowNode("triple", "kernel")] == 3


def test_the_path_leaves_out_constants_cuts_and_dead_ends():
    x, y, unused, loss = field([1.0]), field([0.0]), field([0.0]), field(0.0)
    scale, cut = field([2.0], needs_grad=False), ti.field(float, 1, needs_grad=False)

    @ti.kernel
    def spread():
        y[0], unused[0], cut[0] = x[0] * scale[0], x[0], x[0]

    @ti.kernel
    def total() -> float:
        return y[0] * cut[0]

    def run():
        spread()
        loss[None] = 2 * total()

    flow = flow_of(run, loss, x=x, y=y, unused=unused, scale=scale, cut=cut)
    assert named(flow.path) == {"x>spread", "spread>y", "y>total", "total>total()", "total()>Python", "Python>loss"}
    assert named(flow.edges) - named(flow.path) == {"scale>spread", "spread>unused", "spread>cut", "cut>total"}


def test_one_custom_gradient_that_computes_in_python():
    x, loss = field([3.0]), field(0.0)

    @ti.ad.grad_replaced
    def square():
        loss[None] = x[0] ** 2

    @ti.ad.grad_for(square)
    def square_back():
        x.grad[0] += 2 * x[0] * loss.grad[None]

    flow = flow_of(square, loss, x=x)
    assert named(flow.path) == {"x>square", "square>loss"} and flow.norms == {"x": [(0, 6)], "loss": [(1, 1)]}


def test_work_with_no_seeds_has_a_graph_and_no_chart():
    counts = ti.field(int, 2)

    @ti.kernel
    def count():
        counts[0] = 1

    flow = flow_of(count, field(0.0), counts=counts)
    assert norm_chart(flow) == "" and "None leads from an input to a result" in graph(flow, [])


def test_zeros_and_overflows_get_rows_of_their_own():
    points = list(enumerate([math.nan, math.inf, 1e300, 1.0, 1e-300, 0.0]))
    chart = ElementTree.fromstring(norm_chart(Flow([], set(), set(), set(), {}, {}, 5, {"<a>&": points})))
    heights = [float(dot.get("cy")) for dot in chart.iter("circle")]
    assert heights[0] == heights[1] and heights[1:] == sorted(set(heights))
    assert {"0", "inf, NaN", "<a>&"} <= set(chart.itertext())


def test_forty_kernels_and_fields_do_not_overlap():
    generator = np.random.default_rng(0)
    fields = [FlowNode(f"<field {k}>", "field") for k in range(40)]
    kernels = [FlowNode(f"kernel_{k}", "kernel") for k in range(40)]
    edges = [
        edge
        for kernel, written in zip(kernels, fields, strict=True)
        for edge in (*((fields[k], kernel) for k in generator.choice(40, 2, replace=False)), (kernel, written))
    ]
    flow = Flow(edges, set(edges[::2]), set(), set(), dict.fromkeys(kernels, 2), {"inner": kernels[7]})
    text = graph(flow, [finding("race", None, "", "", kernel="inner")])
    boxes = [[float(r.get(key)) for key in ("x", "y", "width")] for r in ElementTree.fromstring(text).iter("rect")]
    assert len(boxes) == 80 and re.findall(r'kernel error"><title>(\w+)', text) == ["kernel_7"]
    assert all(a[1] != b[1] or a[0] + a[2] < b[0] for a, b in combinations(sorted(boxes), 2))
