"""No two files of adcc import each other, however indirectly: not for types, nor inside a function."""

import graphlib

import pytest


def test_no_import_cycle():
    graph = pytest.importorskip("grimp").build_graph("adcc", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "adcc.ir.nodes" in imports
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail("an import cycle: " + " -> ".join(reversed(error.args[1])), pytrace=False)
