"""Finds the tuner's winners for the same segment at other sizes, since each serves its bucket."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from compiler.heuristics import tuned
from compiler.heuristics.problem import Problem
from compiler.ir.graph import Tensor
from compiler.ir.guards import ALIGNED, bucket_of
from compiler.ir.symbols import Sizes, symbols_of, value_at

_LAYOUT = re.compile(r" (\[[-\d, ]*\]) (\[[-\d, ]*\]) align=")  # in a problem's description
_AMOUNTS = re.compile(r" by \[[-\d, ]*\]")


@dataclass(frozen=True)
class _Outline:
    """A problem's description, taken apart."""

    graph: Hashable  # with each array's order of axes, and with which of its strides are aligned
    sizes: tuple[int, ...]  # of its inputs and outputs

    @staticmethod
    def of(description: Sequence[str]) -> _Outline:
        text = _AMOUNTS.sub("", "\n".join(description))
        layouts = [(json.loads(shape), json.loads(steps)) for shape, steps in _LAYOUT.findall(text)]
        kinds = tuple(
            (sorted(steps).index(each), each % ALIGNED == 0)
            for _, steps in layouts
            for each in steps
        )
        return _Outline(
            (_LAYOUT.sub(" ", text), kinds), tuple(n for shape, _ in layouts for n in shape)
        )


def in_its_bucket(problem: Problem) -> Iterator[Path]:
    """The files of winners for other sizes in a problem's bucket, the nearest first."""
    if not (others := _same_graph(problem)):
        return
    own, distances = _Outline.of(problem.description).sizes, {}
    for path, sizes in others.items():
        pairs = list(zip(own, sizes, strict=True))
        if own != sizes and all(bucket_of(a) == bucket_of(b) for a, b in pairs):
            distances[path] = sum(abs(math.log(a / b)) for a, b in pairs if a != b)
    yield from sorted(distances, key=distances.__getitem__)


def tuned_sizes(problem: Problem, examples: Sizes) -> Iterator[dict[str, int]]:
    """The values of a problem's symbols that have a winner of their very own."""
    fusion = problem.as_written
    tensors = (each for each in (*fusion.inputs, *fusion.outputs) if isinstance(each, Tensor))
    formulas = [size for each in tensors for size in each.shape]
    others = _same_graph(problem.at(examples)) if _files(problem) else {}
    for sizes in others.values():
        found = {}
        for formula, size in zip(formulas, sizes, strict=True):
            if len(names := symbols_of(formula)) == 1:  # solve for it, as if it were linear
                (name,) = names
                near, far = (value_at(formula, {name: examples[name] + n}) for n in (0, ALIGNED))
                found[name] = examples[name] + (size - near) * ALIGNED // (far - near or 1)
        if found and tuple(value_at(each, found) for each in formulas) == sizes:
            yield found


def _files(problem: Problem) -> list[Path]:
    return sorted(tuned.folder_for(problem.target).glob("*.json"))


def _same_graph(problem: Problem) -> dict[Path, tuple[int, ...]]:
    if not (files := _files(problem)):
        return {}
    graph = _Outline.of(problem.description).graph
    outlines = ((path, _stored_outline(path)) for path in files)
    return {path: each.sizes for path, each in outlines if each and each.graph == graph}


@functools.cache  # a file is named by the hash of its description, which so never changes
def _stored_outline(path: Path) -> _Outline | None:
    try:
        return _Outline.of(json.loads(path.read_bytes())["problem"])
    except (OSError, ValueError, KeyError, TypeError):  # its own problem reports that
        return None
