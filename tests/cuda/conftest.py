"""The `gpu` fixture runs a test twice: on the host's stand-in for a GPU, and on a real one if there is one."""

import functools
import shutil
import sys

import pytest

import adcc as ti
from adcc.compiler import nvrtc
from adcc.runtime.arch import backend_for
from adcc.runtime.cuda import backend, driver
from tests.cuda_host import host_driver

_CudaBackend = backend.CudaBackend


@functools.cache
def _backend(is_real):
    with pytest.MonkeyPatch.context() as patch:
        if not is_real:
            patch.setattr(driver, "Driver", host_driver)
        return _CudaBackend()


@pytest.fixture
def needs_gxx():
    if not (shutil.which("g++") and sys.platform == "linux"):
        pytest.skip("the stand-in for a GPU needs g++ on Linux")


@pytest.fixture
def needs_nvrtc():
    if not nvrtc.is_installed():
        pytest.skip("NVRTC is not installed")


@pytest.fixture
def without_a_gpu():
    try:
        driver.Driver()
    except ti.AdccError:
        return
    pytest.skip("this machine has a GPU")


def _use(request, monkeypatch, is_real):
    if not is_real:
        request.getfixturevalue("needs_gxx")
    try:
        chosen = _backend(is_real)
    except ti.AdccError as failure:
        pytest.skip(failure.diagnostic.message)
    monkeypatch.setattr(backend, "CudaBackend", lambda: chosen)
    backend_for.cache_clear()
    request.addfinalizer(backend_for.cache_clear)
    request.addfinalizer(ti.reset)
    ti.init(ti.cuda, default_fp=ti.f64)
    return chosen.device.driver


@pytest.fixture
def host(request, monkeypatch):
    """The stand-in, for tests that watch or steer it."""
    stand_in = _use(request, monkeypatch, is_real=False)
    monkeypatch.setattr(stand_in, "order_of_threads", 2)
    return stand_in


@pytest.fixture
def real_gpu(request, monkeypatch):
    return _use(request, monkeypatch, is_real=True)


@pytest.fixture(params=["host", pytest.param("real_gpu", marks=pytest.mark.gpu)])
def gpu(request):
    """A function that changes the order of blocks and threads, where that can be done."""
    used = request.getfixturevalue(request.param)
    return functools.partial(setattr, used, "order_of_threads") if request.param == "host" else lambda order: None
