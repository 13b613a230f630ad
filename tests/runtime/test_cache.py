import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from adcc.compiler import cache


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def files():
    return [path for path in cache.directory().rglob("*") if path.is_file()]


def test_round_trip(tmp_path):
    assert cache.get("../key") is None
    cache.put("../key", b"value")
    cache.put(b"\xff", b"")
    assert (cache.get("../key"), cache.get(b"\xff")) == (b"value", b"")
    assert list(tmp_path.iterdir()) == [tmp_path / "adcc"]


@pytest.mark.parametrize("setting", ["", "relative"])
def test_default_directory(setting, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", setting)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.directory() == tmp_path / ".cache" / "adcc"


def test_another_version_misses(monkeypatch):
    cache.put("key", b"value")
    monkeypatch.setattr(cache, "__version__", "other")
    assert cache.get("key") is None


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"!"])
def test_damage_is_a_miss_and_heals(damage):
    cache.put("key", b"value")
    [path] = files()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get("key") is None
    cache.put("key", b"value")
    assert cache.get("key") == b"value"


def test_an_entry_under_the_wrong_name_is_a_miss():
    cache.put("a", b"one")
    cache.put("b", b"two")
    cache._path("a").replace(cache._path("b"))
    assert cache.get("b") is None


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "adcc").write_text("a file in the way")
    cache.put("key", b"value")
    assert cache.get("key") is None


def test_the_least_recently_used_go_first(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 16 * 25_000)
    cache.put("favourite", bytes(10_000))
    for k in range(150):
        for path in files():
            os.utime(path, (0, path.stat().st_mtime - 1))
        assert cache.get("favourite") is not None
        cache.put(str(k), bytes(10_000))
        assert cache.get(str(k)) is not None
    assert sum(path.stat().st_size for path in files()) <= cache.MAX_BYTES


def test_concurrent_writers_leave_whole_entries():
    values = [bytes([k]) * 100_000 for k in range(4)]

    def write_and_read(k):
        cache.put("key", values[k % 4])
        return cache.get("key") in values

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(200)))
    assert len(files()) == 1
