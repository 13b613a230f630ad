"""`pytest --adcc` and `--adcc-gradcheck`. pytest loads this for every run, so it imports the rest only when asked."""

from __future__ import annotations

import warnings
from collections.abc import Generator
from typing import Any

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("adcc")
    group.addoption("--adcc", action="store_true", help="`import taichi` gives adcc.")
    group.addoption("--adcc-gradcheck", action="store_true", help="Also check each gradient that a test computes.")
    group.addoption(
        "--adcc-ignore", action="append", default=[], metavar="KIND", help="Turn findings of this kind into notes."
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any `conftest.py` can import Taichi."""
    asked = early_config.known_args_namespace
    if asked.adcc or asked.adcc_gradcheck:
        from adcc.check.ignoring import KINDS
        from adcc.driver.alias import stand_in_for_taichi

        for kind in set(asked.adcc_ignore) - set(KINDS):
            raise pytest.UsageError(f"`--adcc-ignore {kind}`: the kinds are {', '.join(KINDS)}")
        stand_in_for_taichi({"arch": "cpu"} if asked.adcc_gradcheck else {})


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "adcc_no_gradcheck: `--adcc-gradcheck` leaves this test's gradients unchecked")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    if not item.config.getoption("adcc_gradcheck") or item.get_closest_marker("adcc_no_gradcheck"):
        return (yield)
    from adcc.check.api import checking_gradients
    from adcc.check.options import CheckOptions

    with checking_gradients(CheckOptions(ignore=tuple(item.config.getoption("adcc_ignore")))) as report:
        try:
            result, failure = (yield), None
        except Exception as error:
            result, failure = None, error
    if report.checks:
        item.add_report_section("call", "adcc gradcheck", str(report))
    if failure:
        raise failure
    if not report.ok:
        pytest.fail("\n\n".join(str(check) for check in report.checks if check.status == "fail"), pytrace=False)
    for text in dict.fromkeys(str(check) for check in report.checks if check.status != "pass" or check.problems):
        warnings.warn_explicit(text, UserWarning, str(item.path), (item.location[1] or 0) + 1)
    return result
