import linecache
import runpy

import pytest

import adcc as ti

PROGRAM = '''\
"""A docstring."""
{future}
import adcc as ti


def build():
    real = ti.f64
    point = ti.types.vector(2, real)

    @ti.dataclass
    class Körper:
        größe: real

    @ti.data_oriented
    class Solver:
        def __init__(self):
            self.__gain = 2

        @ti.kernel
        def länge(self, p: point) -> real:
            """Text that is
not indented."""
            maß: real = Körper(p[0] +
  p[1]).größe
            return maß * self.__gain

    return Solver().länge


answer = build()([0.1, 0.2])
'''
PLAIN = PROGRAM.format(future="")
VARIANTS = {
    "plain": PLAIN.encode(),
    "crlf": PLAIN.replace("\n", "\r\n").encode(),
    "bom": PLAIN.encode("utf-8-sig"),
    "tabs": PLAIN.replace("    ", "\t").encode(),
    "coding": ("# coding: latin-1\n" + PLAIN).encode("latin-1"),
    "form feed": PLAIN.replace("\n\n\n", "\n\f\n").encode(),
    "no last newline": PLAIN.rstrip().encode(),
    "postponed": PROGRAM.format(future="from __future__ import annotations").encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_file_variants(tmp_path, variant):
    path = tmp_path / "a kernel {file}.py"
    path.write_bytes(VARIANTS[variant])
    assert runpy.run_path(str(path))["answer"] == (0.1 + 0.2) * 2


def test_notebook_cell(monkeypatch):
    """IPython compiles a cell under a name that only `linecache` knows."""
    name, names = "<ipython-input-1-abc>", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(PLAIN), None, PLAIN.splitlines(keepends=True), name))
    exec(compile(PLAIN, name, "exec"), names)
    assert names["answer"] == (0.1 + 0.2) * 2


def test_missing_source():
    with pytest.raises(ti.CompileError, match="cannot find the source of `länge`"):
        exec(compile(PLAIN, "<nowhere>", "exec"), {"__name__": "__main__"})


def test_a_file_edited_after_it_ran(tmp_path):
    path = tmp_path / "edited.py"
    text = "import adcc as ti\n@ti.kernel\ndef number() -> int:\n    return {}\n"
    path.write_text(text.format(1))
    first = runpy.run_path(str(path))["number"]
    path.write_text(text.format(200))
    assert (runpy.run_path(str(path))["number"](), first()) == (200, 1)


def test_carets_count_characters(load):
    names = load("@ti.kernel\ndef faulty():\n    größe = 1 + fehlt\n")
    with pytest.raises(ti.CompileError) as caught:
        names["faulty"]()
    line, carets = caught.value.diagnostic.span.excerpt()
    assert line[carets.index("^") : carets.rindex("^") + 1] == "fehlt"


def test_library_code_carries_the_calling_line(load):
    names = load("@ti.kernel\ndef clear():\n    vel.fill(vel[0].normalized())\n")
    kernel = names["clear"]._specialise()[0].kernel
    assert {(stmt.span.file, stmt.span.line) for stmt in kernel.walk()} == {(kernel.span.file, kernel.span.line + 1)}


def test_a_notebook_shows_the_message_without_adccs_frames():
    with pytest.raises(ti.AdccError) as caught:
        ti.field(float, -1)
    assert caught.value._render_traceback_() == [str(caught.value)]
