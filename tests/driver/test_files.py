import io
import os
import zipfile

import numpy as np
import pytest

from adcc import AdccError
from adcc.driver.given import Reference, Shape, parse_assignments, read_given
from adcc.driver.outputs import atomic_file, write_atomically
from adcc.driver.project import Project, find_files, load_project


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(save, *args, **named):
    buffer = io.BytesIO()
    save(buffer, *args, **named)
    return buffer.getvalue()


def zipped(name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def test_values():
    texts = ["a=2", "b = -1e-3", "c=[1, 2]", "d=shape:64x3", "e=shape:", "f='x=y'", "g=solver.u[0]", "h=-inf", "i=true"]
    values = [2, -1e-3, [1, 2], Shape((64, 3)), Shape(()), "x=y", Reference("solver.u[0]"), -np.inf, True]
    assert list(parse_assignments(texts, "--arg").values()) == values


@pytest.mark.parametrize("text", ["a", "=1", "a=", "a=shape:4x", "a=shape:-1", "a=1 +", "a=f(1)", "a=x.npy"])
def test_bad_values(text):
    with pytest.raises(AdccError, match="bad-value"):
        parse_assignments([text], "--arg")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.npy", None, "No such file"),
        ("a.npy", b"", "it is empty"),
        ("a.npy", b"1,2,3\n", "not in that format"),
        ("a.npy", saved(np.save, np.zeros(9))[:-8], "cannot read a.npy"),
        ("a.npy", saved(np.save, np.zeros(9))[:20], "cannot read a.npy"),
        ("a.npy", saved(np.save, np.array([{}])), "never unpickles"),
        ("a.npy", saved(np.save, np.array([1j])), "holds complex128"),
        ("a.npy", saved(np.savez, x=1), "--inputs a.npy"),
        ("a.npz", saved(np.save, 1), "--arg NAME=@a.npz"),
        ("a.npz", saved(np.savez, x=np.zeros(9))[:-30], "cannot read a.npz"),
        ("a.npz", saved(np.savez, x=np.array([{}])), "never unpickles"),
        ("a.npz", saved(np.savez, x="text"), "`x` in a.npz holds"),
        ("a.npz", zipped("notes.txt", "hello"), "holds no array"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_bad_array_files(tmp_path, name, content, expected):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(AdccError, match=expected):
        read_given(name, []) if name.endswith(".npz") else read_given(None, [f"x=@{name}"])


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    write_atomically("out", "old")
    with pytest.raises(AdccError, match="cannot write out: No space"), atomic_file("out") as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "old")]


def test_outputs_follow_links_and_refuse_folders(tmp_path):
    os.symlink("real", "link")
    write_atomically("link", "new")
    assert ((tmp_path / "real").read_text(), os.path.islink("link")) == ("new", True)
    with pytest.raises(AdccError, match="it is a folder"):
        write_atomically(tmp_path, "")


def test_folders_give_each_python_file_once_in_order(write):
    for name in ("b.py", "a.py", "in/c.py", "notes.txt", ".hidden/d.py", "env/pyvenv.cfg", "env/e.py"):
        write(f"kernels/{name}", "")
    assert list(map(str, find_files([], Project()))) == ["kernels/a.py", "kernels/b.py", "kernels/in/c.py"]
    assert [file.name for file in find_files(["kernels/b.py", "kernels"], Project())] == ["b.py", "a.py", "c.py"]


def test_pyproject_with_a_bom_and_crlf(tmp_path):
    (tmp_path / "pyproject.toml").write_bytes("[tool.adcc]\r\nnondet_tol = 1\r\n".encode("utf-8-sig"))
    assert load_project().table == {"nondet-tol": 1}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"[tool.adcc]\npaths = 3\n", "toml:2: .* must list files"),
        (b"[tool.adcc]\n\npaths = ['gone']\n", "toml:3: .* gone does not exist"),
        (b"[tool]\nadcc = 1\n", "toml:2: .* must be a table"),
        (b"[tool.adcc]\n# \xe9\n", "toml:2: .* is not UTF-8"),
        ("[tool.adcc]\n".encode("utf-16"), "is UTF-16"),
        (b"[tool.adcc]\rthreads = 1\r", "not with CR alone"),
        ("[tool.adcc]\nthreads\xa0= 1\n".encode(), "invisible character U.00A0"),
        (b"[tool.adcc]\npaths = [", "toml:2: .* not valid TOML"),
    ],
)
def test_bad_pyproject(tmp_path, content, expected):
    (tmp_path / "pyproject.toml").write_bytes(content)
    with pytest.raises(AdccError, match=expected):
        find_files([], load_project())
