"""Tuned parameters serve their bucket of sizes, and a script's lengths are tuned by the bucket."""

import json
from pathlib import Path

import numpy as np
import pytest

from compiler import fuse, pipeline
from compiler.heuristics import tuned
from compiler.heuristics.problem import HOST
from tests.tensors import problem_for

SCRIPT = """
import numpy
from compiler import fuse

double = fuse(lambda x: x * 2)
for length in [10, *range(70, 129)]:
    double(numpy.ones((length, 64), numpy.float32))
"""


def double(x):
    return x * 2


def rows(length, width=64):
    return np.ones((length, width), np.float32)


def store(x, block):
    params = {"vector": 2, "unroll": 4, "block": block, "grid": "flat"}
    tuned.save(problem_for(double, x, target=HOST), tuned.Tuned("pointwise", 1, params))


@pytest.mark.parametrize(
    ("x", "origin"),
    [
        (rows(100), "tuned"),
        (rows(97), "tuned"),
        (rows(96), "rule"),
        (rows(129), "rule"),
        (rows(120, 63), "rule"),
        (rows(64, 120).T, "rule"),
    ],
    ids=["inside", "first", "below", "above", "misaligned", "transposed"],
)
def test_a_winner_serves_the_other_sizes_of_its_bucket(x, origin, empty_home):
    store(rows(120), block=256)
    assert fuse(double).explain(x).segments[0].params_from == origin


def test_each_winner_still_runs_at_its_own_sizes_when_those_vary(untuned_home, monkeypatch):
    for length, block in [(100, 64), (110, 256), (128, 512)]:
        store(rows(length), block)
    blocks, plan = [], pipeline.plan

    def recorded(*given):
        blocks.append((made := plan(*given)).choices[0].params["block"])
        return made

    monkeypatch.setattr(pipeline, "plan", recorded)
    fused = fuse(double)
    for length in (10, 110, 105, 100, 120, 128, 110, 100):
        np.testing.assert_array_equal(fused(rows(length)), 2 * rows(length))
    assert blocks == [128, 256, 512, 64]


def test_a_scripts_lengths_are_tuned_once_for_each_bucket(autotune):
    Path("lengths.py").write_text(SCRIPT)
    assert autotune("run", "lengths.py", "--device", "host", "--trials", 2)[0] == 0
    stored = (json.loads(each.read_text()) for each in tuned.folder_for(HOST).iterdir())
    shapes = sorted(each["problem"][0].split("[")[1].partition("]")[0] for each in stored)
    assert shapes == ["10, 64", "128, 64", "96, 64"]

    fused = fuse(double)
    fused(rows(3))
    for length in (66, 101):
        explanation = fused.explain(rows(length))
        assert (explanation.symbols, explanation.segments[0].params_from) == (
            {"s0": length},
            "tuned",
        )
