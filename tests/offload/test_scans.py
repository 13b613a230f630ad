"""Inner loops with a recurrence, whose other statements run in lanes a batch at a time."""

import numpy as np

import adcc as ti
from adcc.offload.inner_lanes import SPLIT
from adcc.offload.inspection.versions import NOTE as NO_RACE
from tests.support import close, dump, field, noise


def test_compositing_of_segments_shorter_and_longer_than_a_batch():
    ti.init(default_fp=ti.f64)
    lengths = np.resize([0, 1, 15, 16, 17, 127, 128, 129, 300], 90)
    starts = np.cumsum(lengths + 1) - lengths - 1
    size = (lengths + 1).sum()
    density, direction = 0.01 * noise(size), noise(size, seed=1)
    table, x = field(np.int32([starts, lengths]).T.copy()), field(density)
    light, loss = field(np.zeros(size)), field(0.0)

    @ti.kernel
    def composite():
        for r in range(90):
            light[table[r, 0]] = 1.0
            total = 0.0
            for s in range(table[r, 0], table[r, 0] + table[r, 1]):
                through = ti.exp(-x[s])
                total += light[s] * (1 - through) * ti.cos(x[s])
                light[s + 1] = light[s] * through
            loss[None] += total**2

    def plain(x):
        rays = (x[start : start + length] for start, length in zip(starts, lengths, strict=True))
        return sum((np.exp(ray - ray.cumsum()) * (1 - np.exp(-ray)) * np.cos(ray)).sum() ** 2 for ray in rays)

    with ti.ad.Tape(loss):
        composite()
    expected = plain(density + 1e-30j * direction)
    close(loss[None], expected.real)
    close(x.grad.to_numpy() @ direction, expected.imag / 1e-30)
    assert all(SPLIT in dump("offload", composite, direction=way) for way in ("forward", "adjoint"))


def test_rays_that_count_their_own_samples_and_stop_when_opaque():
    ti.init(default_fp=ti.f64)
    lengths = np.resize([0, 1, 5, 40, 90], 600)
    starts = np.cumsum(lengths) - lengths
    density, direction = 0.2 * noise(lengths.sum()), noise(lengths.sum(), seed=1)
    table, x, weight = field(np.int32([starts, lengths]).T.copy()), field(density), field(0 * density)
    taken = field(np.zeros(600, np.int32))

    @ti.kernel
    def composite():
        for r in range(600):
            light, k = 1.0, 0
            while k < table[r, 1]:
                weight[table[r, 0] + k] = light * x[table[r, 0] + k]
                light *= ti.exp(-x[table[r, 0] + k])
                if light < 0.01:
                    break
                k += 1
            taken[r] = k

    def plain(x):
        weights, counts = np.zeros_like(x), []
        for start, length in zip(starts, lengths, strict=True):
            own = x[start : start + length]
            counts.append(np.sum(np.exp(-np.cumsum(own.real)) >= 0.01))
            weights[start : start + length] = own * np.exp(own - np.cumsum(own)) * (np.arange(length) <= counts[-1])
        return weights, counts

    assert all(NO_RACE in dump("offload", composite, direction=way) for way in ("forward", "adjoint"))
    composite()
    close(weight, plain(density)[0])
    close(taken, plain(density)[1])
    (by_x,) = ti.ad.vjp(composite, weight, [x], np.ones_like(density))
    close(by_x @ direction, plain(density + 1e-30j * direction)[0].sum().imag / 1e-30)
