import pytest

import adcc as ti


@pytest.fixture(autouse=True)
def fresh():
    ti.reset()
    yield
    ti.reset()
