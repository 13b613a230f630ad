"""Doubles, and a log with less room."""

import pytest

import adcc as ti
from adcc.runtime import copies, log


@pytest.fixture(autouse=True)
def doubles():
    ti.init(default_fp=ti.f64)


@pytest.fixture
def no_copies(monkeypatch):
    """As for fields that are too large to copy."""
    monkeypatch.setattr(log, "STATE", 0)
    monkeypatch.setattr(copies, "MOST_HELD", 0)


@pytest.fixture
def short_log(monkeypatch):
    monkeypatch.setattr(log, "SEGMENT", 8 << 10)
