"""The kernel cache stays within its size limit."""

import ctypes
import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from compiler import FusionError, counters, fuse
from compiler.frontend.torch_backend import backend
from compiler.runtime.build import cache, eviction
from compiler.runtime.build.cache import Recipe

CROWDING = """
import random
from compiler.runtime.build.cache import Recipe

for number in random.choices(range(40), k=300):
    binary = bytes([number]) * 968
    assert Recipe((str(number),), ".cubin", lambda: binary).content() == binary
"""


@pytest.fixture(autouse=True)
def room_for_five(empty_home, monkeypatch):
    monkeypatch.setenv("FUSETUNE_CACHE_LIMIT", "5KB")


def kilobyte(name, suffix=".cubin"):
    return Recipe((name,), suffix, lambda: bytes(968))  # and its checksum


def built_long_ago(*recipes):
    paths = [recipe.fetch() for recipe in recipes]
    for second, path in enumerate(paths):
        for each in (path, cache.lock_path(path.name)):
            each.touch()
            os.utime(each, (second, second))
    return paths


def test_the_least_recently_used_files_go_with_their_locks_whatever_their_suffix():
    recipes = [kilobyte(each, f".{each}") for each in ("ptx", "jit", "entry", "so", "cubin")]
    paths = built_long_ago(*recipes)
    recipes[0].content()
    assert cache.size() == 5000
    kilobyte("new").fetch()
    for files in (paths, [cache.lock_path(path.name) for path in paths]):
        assert [each.exists() for each in files] == [True, False, False, True, True]
    assert cache.size() == 4000


def test_leftovers_of_failed_builds_go_but_parameters_and_other_locks_stay(empty_home):
    folder = kilobyte("first").fetch().parent
    kept = [empty_home / "tuned/host/a.json", empty_home / "learned/host/matmul.json"]
    kept += [cache.lock_path("gpu-1234"), cache.lock_path("queue-node/lock")]
    dropped = [folder / ".1234.draft", cache.lock_path(f"{kilobyte('failed').file_name}.log")]
    for path in (*kept, *dropped):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("old")
        os.utime(path, (0, 0))
    (being_written := folder / ".5678.draft").write_bytes(bytes(9000))
    for name in "abcde":
        kilobyte(name).fetch()
    assert all(path.exists() for path in (*kept, being_written))
    assert not any(path.exists() for path in dropped)


def test_the_folder_is_listed_only_when_its_total_is_unknown_or_over_the_limit(monkeypatch):
    listings, entries = [], eviction._entries
    monkeypatch.setattr(eviction, "_entries", lambda each: listings.append(1) or entries(each))
    for name in "abcde" * 2:
        kilobyte(name).fetch()
    assert len(listings) == 1
    cache.lock_path("total").write_text("damaged")
    monkeypatch.setenv("FUSETUNE_CACHE_LIMIT", "2500")
    kilobyte("f").fetch()
    assert (len(listings), cache.size()) == (2, 2000)


def test_processes_that_drop_each_others_files_all_get_what_they_ask_for():
    command = [sys.executable, "-W", "error::UserWarning", "-c", CROWDING]
    processes = [subprocess.Popen(command) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert 0 < cache.size() <= 5000


def test_a_kernel_that_is_dropped_as_it_is_loaded_is_built_again(empty_home, monkeypatch):
    load, before = ctypes.CDLL, counters().compiles

    def too_late(name):
        for library in empty_home.glob("kernels/*/*.so"):
            library.unlink()
        return load(name)

    monkeypatch.setenv("FUSETUNE_CACHE_LIMIT", "none")
    monkeypatch.setattr(ctypes, "CDLL", too_late)
    assert fuse(lambda x: x * 23)(np.ones(2)).tolist() == [23, 23]
    assert counters().compiles == before + 2


def test_a_read_only_cache_is_used_as_it_is_even_over_the_limit(monkeypatch):
    def refuse(*_):
        raise OSError("Read-only file system")

    paths = built_long_ago(*map(kilobyte, "abc"))
    monkeypatch.setenv("FUSETUNE_CACHE_LIMIT", "1KB")
    monkeypatch.setattr(os, "utime", refuse)
    assert [kilobyte(name).fetch() for name in "abc"] == paths
    assert cache.size() == 3000


@pytest.mark.parametrize(
    ("text", "size"), [("", 2e9), (" 1.5 gb", 1.5e9), ("2MiB", 2**21), ("None", math.inf)]
)
def test_a_limit_is_a_size_with_a_unit(text, size, monkeypatch):
    monkeypatch.setenv("FUSETUNE_CACHE_LIMIT", text)
    assert eviction.size_limit() == size


@pytest.mark.parametrize("text", ["0", "-1GB", "lots", "5 parsecs", "nan", "1,5GB"])
def test_a_bad_limit_is_refused_before_anything_is_built(text, monkeypatch):
    monkeypatch.setenv("FUSETUNE_CACHE_LIMIT", text)
    with pytest.raises(FusionError, match=f"FUSETUNE_CACHE_LIMIT is '{text}': give a size"):
        Recipe(("a",), ".so", pytest.fail).fetch()


def test_a_bad_limit_is_an_error_of_torch_compile_too(monkeypatch):
    monkeypatch.setenv("FUSETUNE_CACHE_LIMIT", "lots")
    with pytest.raises(RuntimeError, match="FUSETUNE_CACHE_LIMIT is 'lots'"):
        torch.compile(lambda x: x * 2, backend=backend)(torch.ones(2))


def test_doctor_gives_the_size_and_the_limit(autotune, tmp_path, monkeypatch):
    def detail(limit):
        monkeypatch.setenv("FUSETUNE_CACHE_LIMIT", limit)
        return next(f for f in autotune("doctor", "--json")[1] if f["name"] == "kernel cache")

    monkeypatch.setenv("FUSETUNE_HOME", str(tmp_path / "other"))
    Recipe(("a",), ".ptx", lambda: bytes(300_000)).fetch()
    assert detail("8MB")["detail"].endswith("kernels, 0.3 MB with a limit of 8.0 MB")
    assert not detail("lots")["found"]
