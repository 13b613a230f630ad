"""MLS-MPM on a sparse grid: elastic blocks collide in a small part of a large domain.

Run as a script, it takes the gradient of a short run: `adcc gradcheck benchmarks/sparse/mpm.py`.
"""

import numpy as np
import taichi as ti

# The levels above the blocks, and the side of a block, by the number of dimensions.
_LAYOUTS = {2: ((64, 128), 8), 3: ((32, 32), 4)}
_DT, _MU, _LAMBDA = 0.02, 40.0, 40.0  # a cell's side is 1


@ti.data_oriented
class Simulation:
    """The domain has 65,536² or 4,096³ cells, and a cell starts with about 2**dim particles."""

    def __init__(self, dim, count, needs_grad=False):
        (outer, inner), side = _LAYOUTS[dim]
        self.dim, axes = dim, (ti.ij, ti.ijk)[dim - 2]
        self.x, self.v = (ti.Vector.field(dim, float, count, needs_grad=needs_grad) for _ in range(2))
        self.affine, self.deform = (ti.Matrix.field(dim, dim, float, count, needs_grad=needs_grad) for _ in range(2))
        self.grid_v, self.grid_m = ti.Vector.field(dim, float), ti.field(float)
        self.grid = ti.root.pointer(axes, outer)
        half = outer * inner * side // 2
        self.grid.pointer(axes, inner).dense(axes, side).place(self.grid_v, self.grid_m, offset=(-half,) * dim)
        self.loss = ti.field(float, (), needs_grad=needs_grad)

        rng, width = np.random.default_rng(0), (count / 2**dim) ** (1 / dim)
        x = rng.uniform(-width / 2, width / 2, (count, dim))
        x[:, 0] += np.sign(x[:, 0])
        v = 0.1 * rng.standard_normal((count, dim))
        v[:, 0] -= 2 * np.sign(x[:, 0])
        self.x.from_numpy(x.astype(np.float32))
        self.v.from_numpy(v.astype(np.float32))
        self.deform.from_numpy(np.tile(np.eye(dim, dtype=np.float32), (count, 1, 1)))

    @ti.func
    def stencil(self, p):
        base = ti.floor(self.x[p] - 0.5, int)
        f = self.x[p] - base
        return base, f, [0.5 * (1.5 - f) ** 2, 0.75 - (f - 1) ** 2, 0.5 * (f - 0.5) ** 2]

    @ti.kernel
    def to_grid(self):
        for p in self.x:
            base, f, w = self.stencil(p)
            identity = ti.Matrix.identity(float, self.dim)
            deform = (identity + _DT * self.affine[p]) @ self.deform[p]
            self.deform[p] = deform
            stress = _MU * (deform @ deform.transpose() - identity) + _LAMBDA * ti.log(deform.determinant()) * identity
            affine = self.affine[p] - 4 * _DT * stress
            for offset in ti.static(ti.grouped(ti.ndrange(*(3,) * self.dim))):
                weight = 1.0
                for axis in ti.static(range(self.dim)):
                    weight *= w[offset[axis]][axis]
                self.grid_v[base + offset] += weight * (self.v[p] + affine @ (offset - f))
                self.grid_m[base + offset] += weight

    @ti.kernel
    def on_grid(self):
        for I in ti.grouped(self.grid_m):
            self.grid_v[I] = self.grid_v[I] / (self.grid_m[I] + 1e-6)
            self.grid_v[I][1] -= _DT

    @ti.kernel
    def to_particles(self):
        for p in self.x:
            base, f, w = self.stencil(p)
            v, affine = ti.Vector.zero(float, self.dim), ti.Matrix.zero(float, self.dim, self.dim)
            for offset in ti.static(ti.grouped(ti.ndrange(*(3,) * self.dim))):
                weight = 1.0
                for axis in ti.static(range(self.dim)):
                    weight *= w[offset[axis]][axis]
                v += weight * self.grid_v[base + offset]
                affine += 4 * weight * self.grid_v[base + offset].outer_product(offset - f)
            self.v[p], self.affine[p] = v, affine
            self.x[p] += _DT * v

    @ti.kernel
    def measure(self):
        for p in self.x:
            self.loss[None] += self.v[p].norm_sqr() + 0.01 * self.x[p][0] ** 2

    def step(self):
        self.grid.deactivate_all()
        self.to_grid()
        self.on_grid()
        self.to_particles()


if __name__ == "__main__":
    ti.init(ti.cpu)
    simulation = Simulation(2, 400, needs_grad=True)
    with ti.ad.Tape(simulation.loss):
        for _ in range(20):
            simulation.step()
        simulation.measure()
    print(simulation.loss[None], simulation.v.grad[0])
