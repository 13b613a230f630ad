import gc
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from adcc.compiler import toolchain
from adcc.emit.llvm.target import host_target, named_target
from adcc.runtime import jit, native
from adcc.runtime.native import library
from tests.support import load_llvm


def returning(number):
    """Passes a number through the heap, a stack slot and a helper."""
    return f"""
declare ptr @malloc(i64)
declare void @free(ptr)
define internal i32 @helper(ptr %cell) alwaysinline {{
  %value = load volatile i32, ptr %cell
  ret i32 %value
}}
define i32 @answer(ptr %args) {{
  %slot = alloca i32
  store i32 {number}, ptr %slot
  %number = load i32, ptr %slot
  %cell = call ptr @malloc(i64 4)
  store volatile i32 %number, ptr %cell
  %value = call i32 @helper(ptr %cell)
  call void @free(ptr %cell)
  ret i32 %value
}}"""


def answer(loaded):
    return native.entry(loaded.address("answer"))(b"")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_libraries_are_independent():
    first, second = load_llvm(returning(1), cache=False), load_llvm(returning(2), cache=False)
    assert (answer(first), answer(second)) == (1, 2)
    gone = weakref.ref(first)
    del first
    gc.collect()
    assert gone() is None
    assert answer(second) == 2


def test_helpers_and_stack_slots_disappear():
    text = toolchain.optimised_text(returning(1), host_target())
    assert "@answer" in text
    assert "helper" not in text
    assert "alloca" not in text


def test_load_object():
    assert answer(jit.load_object(toolchain.object_code(returning(3), host_target()), cache=False)) == 3


def test_a_warm_cache_compiles_nothing(monkeypatch):
    load_llvm(returning(4), cache=True)
    monkeypatch.delattr(toolchain, "object_code")
    assert answer(load_llvm(returning(4), cache=True)) == 4


def test_a_corrupt_cache_compiles_again(tmp_path):
    load_llvm(returning(5), cache=True)
    for path in tmp_path.glob("adcc/*/*"):
        path.write_bytes(path.read_bytes().replace(b"\x05", b"\x06"))
    assert answer(load_llvm(returning(5), cache=True)) == 5


def test_no_cache_leaves_no_files(tmp_path):
    load_llvm(returning(6), cache=False)
    assert not list(tmp_path.iterdir())


def test_threads_compile_at_once():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda k: answer(load_llvm(returning(k), cache=False)), range(40))) == list(range(40))


def test_invalid_code_raises():
    with pytest.raises(RuntimeError, match="dominate"):
        load_llvm("define i32 @f() {\n %a = add i32 %b, 1\n %b = add i32 1, 1\n ret i32 %a\n}", cache=False)


def test_a_missing_symbol_raises():
    loaded = load_llvm(returning(7), cache=False)
    with pytest.raises(RuntimeError, match="question"):
        loaded.address("question")
    assert answer(loaded) == 7


@pytest.mark.parametrize("cpu", ["x86-64", "haswell", "znver4", "neoverse-n1"])
def test_the_support_library_builds_for(cpu):
    target = named_target(cpu)
    assert b"adcc_parallel" in toolchain.object_code(library.source(target), target, quick=True)
    assert b"adcc_move" in toolchain.object_code(library.view_source(), target)


def test_a_masked_load_stays_before_a_store_to_its_address():
    """LLVM 22's `instruction_combine` would load again at the `select`."""
    text = """
define i32 @answer(ptr %args) {
  %cell = load ptr, ptr %args
  %given = load <4 x i32>, ptr %cell
  %mask = icmp sgt <4 x i32> %given, zeroinitializer
  %old = call <4 x i32> @llvm.masked.load.v4i32.p0(ptr align 4 %cell, <4 x i1> %mask, <4 x i32> zeroinitializer)
  call void @llvm.masked.store.v4i32.p0(<4 x i32> zeroinitializer, ptr align 4 %cell, <4 x i1> %mask)
  %held = select <4 x i1> %mask, <4 x i32> %old, <4 x i32> %given
  %sum = call i32 @llvm.vector.reduce.add.v4i32(<4 x i32> %held)
  ret i32 %sum
}"""
    cell, loaded = np.array([100, -1, 20, -2], np.int32), load_llvm(text, cache=False)
    assert native.entry(loaded.address("answer"))(struct.pack("P", cell.ctypes.data)) == 117
    assert cell.tolist() == [0, -1, 0, -2]
