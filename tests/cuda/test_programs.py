"""Whole programs: all of them on a real GPU, and a quick choice on the stand-in."""

import contextlib
import runpy
from pathlib import Path

import pytest

from adcc.runtime.config import settings
from tests.cuda_host.fuzz import compare
from tests.fuzz.compare import Unsuitable

FOLDER = Path(__file__).parent.parent / "programs"
PROGRAMS = [path.stem for path in sorted(FOLDER.glob("*.py")) if path.stem not in ("oracles", "test_programs")]
QUICK = """
    atomic_counter_compaction atomic_max_and_min custom_gradient_recomputes_scratch forward_mode_while_break_continue
    gather_scatter_nd hessian_through_overwrites host_adds_to_loss_inside_tape host_loop_on_kernel_return_value
    host_write_between_launches kernel_grad_jacobian_rows local_matrix_dynamic_index numpy_argument_reused_by_host
    statements_mixed_with_parallel_loops svd_2x2
"""


def run(name, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    with monkeypatch.context() as patch:  # undone before the fixture resets adcc to the CPU
        patch.setitem(settings.overrides, "arch", "cuda")
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize("name", QUICK.split())
def test_on_the_host(host, name, monkeypatch):
    launches = host.counts["launches"]
    run(name, monkeypatch)
    assert host.counts["launches"] > launches


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROGRAMS)
def test_on_a_gpu(real_gpu, name, monkeypatch):
    for library in ("torch", "jax"):
        if f"import {library}" in (FOLDER / f"{name}.py").read_text():
            pytest.importorskip(library)
    run(name, monkeypatch)


@pytest.mark.parametrize("first_seed", [0, 100, 200])
def test_random_programs(gpu, first_seed):
    compared = 0
    for seed in range(first_seed, first_seed + 4):
        with contextlib.suppress(Unsuitable):
            compare(seed, gpu)
            compared += 1
    assert compared
