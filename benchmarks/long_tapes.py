"""python benchmarks/long_tapes.py [COUNT]: how a tape's cost grows with ten times as many fields, arrays or steps.

Each ratio is given for the time, and for the lines of Python that run, which no other process can disturb.
"""

import gc
import sys
import time

import numpy as np

import adcc as ti


@ti.kernel
def add_field(x: ti.template(), loss: ti.template()):
    loss[None] += x[0] ** 2


@ti.kernel
def copy_field(x: ti.template(), y: ti.template()):
    y[0] = x[0] * x[0]


@ti.kernel
def add_array(x: ti.types.ndarray(), loss: ti.template()):
    loss[None] += x[0] ** 2


@ti.kernel
def add_slope(x: ti.types.ndarray(), slope: ti.types.ndarray(), loss: ti.template()):
    slope[0] += 2 * x[0] * loss.grad[None]


@ti.kernel
def drive(x: ti.template(), rate: ti.types.ndarray()):
    for i in x:
        x[i] = ti.sin(x[i]) + rate[0]


@ti.kernel
def drive_and_report(x: ti.template(), report: ti.types.ndarray()):
    report[0] = 1
    for i in x:
        x[i] = ti.sin(x[i])


def field(size=2, needs_grad=True):
    return ti.field(ti.f64, size, needs_grad=needs_grad)


def taped(items, step, loss, **options):
    def run():
        with ti.ad.Tape(loss, **options):
            for item in items:
                step(item)

    return run


def host_written_fields(count, loss):
    def step(x):
        x[0] = 1
        add_field(x, loss)
        x[1] = 2

    return taped([field() for _ in range(count)], step, loss)


def host_written_ndarrays(count, loss):
    def step(x):
        x[0] = 1
        add_array(x, loss)

    return taped([ti.ndarray(ti.f64, 2, needs_grad=True) for _ in range(count)], step, loss)


def undeclared_fields(count, loss):
    x = field()
    return taped(
        [field(needs_grad=False) for _ in range(count)], lambda y: (copy_field(x, y), add_field(y, loss)), loss
    )


def _custom(loss):
    forward = ti.ad.grad_replaced(lambda x: add_array(x, loss))
    ti.ad.grad_for(forward)(lambda x: add_slope(x, x.grad, loss))
    return forward


def custom_gradient_arrays(count, loss):
    return taped([ti.ndarray(ti.f64, 2, needs_grad=True) for _ in range(count)], _custom(loss), loss)


def custom_gradient_tensors(count, loss):
    import torch

    tensors = [torch.ones(2, dtype=torch.float64, requires_grad=True) for _ in range(count)]
    for tensor in tensors:
        tensor.grad = torch.zeros_like(tensor)
    return taped(tensors, _custom(loss), loss)


def _limited(kernel, arrays, loss):
    x, limit = field(512), 400_000
    return taped(arrays, lambda array: (kernel(x, array), add_field(x, loss)), loss, memory_limit=limit)


def numpy_arguments_under_a_limit(count, loss):
    return _limited(drive, [np.ones(2) for _ in range(count)], loss)


def written_numpy_arguments_under_a_limit(count, loss):
    return _limited(drive_and_report, [np.ones(2) for _ in range(count)], loss)


def rows_of_an_array_under_a_limit(count, loss):
    return _limited(drive, list(np.ones((count, 2))), loss)


def rows_of_a_tensor(count, loss):
    import torch

    tensor = torch.ones(count, 2, dtype=torch.float64, requires_grad=True)
    return taped(range(count), lambda row: add_array(tensor[row], loss), loss)


def steps_counted_in_a_field(count, loss):
    x, now = field((count + 1, 1024)), ti.field(ti.i32, ())

    @ti.kernel
    def step():
        for i in range(1024):
            x[now[None] + 1, i] = ti.sin(x[now[None], i])
        now[None] = (now[None] + 1) % count

    return taped(range(count), lambda _: step(), loss)


CASES = [
    host_written_fields,
    host_written_ndarrays,
    undeclared_fields,
    custom_gradient_arrays,
    custom_gradient_tensors,
    numpy_arguments_under_a_limit,
    written_numpy_arguments_under_a_limit,
    rows_of_an_array_under_a_limit,
    rows_of_a_tensor,
    steps_counted_in_a_field,
]


def prepared(case, count):
    """A function that runs one tape, with all of its kernels compiled."""
    run = case(count, field(()))
    run()
    gc.collect()
    return run


def lines(run):
    count, outer = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    sys.settrace(trace)
    try:
        run()
    finally:
        sys.settrace(outer)
    return count


def seconds(run):
    def once():
        start = time.process_time()
        run()
        return time.process_time() - start

    return min(once() for _ in range(3))


def main(count=100):
    print(f"{'':40}{count:>8} (ms){10 * count:>8} (ms)  time ratio  line ratio")
    for case in CASES:
        figures = []
        for size in (count, 10 * count):
            ti.init(arch=ti.cpu, cpu_max_num_threads=1)
            run = prepared(case, size // 5 if case.__name__.endswith("fields") else size)
            figures.append((1e3 * seconds(run), lines(run)))
        (few, few_lines), (many, many_lines) = figures
        name = case.__name__.replace("_", " ")
        print(f"{name:40}{few:13.1f}{many:13.1f}{many / few:12.1f}{many_lines / few_lines:12.1f}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
