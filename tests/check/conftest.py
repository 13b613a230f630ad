import pytest

import adcc as ti


@pytest.fixture(autouse=True)
def double_precision():
    ti.init(default_fp=ti.f64)
    yield
    ti.reset()
