"""What a scheduler is asked about: one segment, at its sizes, on one kind of device."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass

from compiler.ir.graph import Fusion, Scalar, Tensor, Value
from compiler.ir.guards import current_guards
from compiler.ir.ops.attention import body_of
from compiler.ir.printer import fusion_label
from compiler.ir.rescaling import unscaled, without_rescaling
from compiler.ir.symbols import Sizes
from compiler.lazy import cached_property
from compiler.passes.concretize import at_sizes
from compiler.passes.cse import merge_repeated_arithmetic
from compiler.passes.matmul_rewrites import as_reduction
from compiler.passes.split_outputs import Parts, split_outputs


@dataclass(frozen=True)
class Target:
    """A kind of device. Tuned parameters and records are kept by its name."""

    name: str
    arch: str | None = None  # such as "sm_90a"; None on the host
    multiprocessors: int = 1
    cache_bytes: int = 0
    shared_bytes: int = 227 * 1024  # the most that a block may have
    has_clusters: bool = True
    has_mma: bool = True  # whether it has the instructions of the generated matmul kernel
    largest_cluster: int = 8  # in blocks, if it has clusters
    library_scales_blocks: bool = False  # whether `torch._scaled_mm` takes scales for blocks here

    @property
    def has_dependent_launch(self) -> bool:
        """Whether it has programmatic dependent launch, which came with clusters, in Hopper."""
        return self.has_clusters

    @property
    def has_float8(self) -> bool:
        """Whether its tensor cores multiply 8-bit floats."""
        return self.arch is not None and int(self.arch.removeprefix("sm_").rstrip("a")) >= 89

    @property
    def cluster_limit(self) -> int:
        return self.largest_cluster if self.has_clusters else 1

    def why_no_cluster(self, blocks: int) -> str | None:
        if blocks <= self.cluster_limit:
            return None
        if not self.has_clusters:
            return f"{self.name} has no thread-block clusters"
        return f"a cluster on {self.name} has at most {self.largest_cluster} blocks"

    @property
    def folder(self) -> str:
        """The name, made safe for use as a folder's."""
        return re.sub(r"[^\w-]+", "_", self.name)


HOST = Target("host")
H100 = Target("NVIDIA H100 80GB HBM3", "sm_90a", 132, 50 * 2**20, library_scales_blocks=True)


@dataclass(frozen=True)
class Problem:
    """A segment on a target, with the rewritten forms of it that schedulers work on."""

    as_written: Fusion  # the segment as it was cut, which gives the problem its key
    target: Target

    @cached_property
    def fusion(self) -> Fusion:
        """The segment after common subexpression elimination."""
        return merge_repeated_arithmetic(self.as_written)

    @cached_property
    def parts(self) -> Parts | None:
        """The segment with an output for each part of a large `cat` or sum of pads, if that pays.

        In one loop nest under predicates, every element would compute every part.
        """
        return split_outputs(self.fusion)

    @cached_property
    def as_reduction(self) -> Problem:
        """The same problem, with its matmul rewritten as a sum of products."""
        return Problem(as_reduction(self.fusion), self.target)

    @cached_property
    def typical(self) -> Problem:
        """The same problem at the typical sizes of its bucket, which parameters are chosen for."""
        return self.at(current_guards().typical)

    def at(self, sizes: Sizes) -> Problem:
        """The same problem for these values of its symbols, or itself if it has none."""
        if not sizes or not self.as_written.symbols():
            return self
        return Problem(at_sizes(self.as_written, sizes), self.target)

    @cached_property
    def description(self) -> list[str]:
        """The graph, sizes and strides as text, with a line for each input, op and output.

        Users' stored results are found by the hash of this text, so it must not change. That is why
        it does not use the IR printer, which may.
        """
        numbers: dict[Value, int] = {}

        def refer(value: Value) -> str:
            if isinstance(value, Scalar) and value.constant is not None:
                return f"{value.dtype.value}({value.constant!r})"
            return f"%{numbers.setdefault(unscaled(value), len(numbers))}"

        def in_memory(value: Value) -> str:
            text = f"{refer(value)} {value.dtype.value}"
            if isinstance(value, Tensor):
                text += f" {list(value.shape)} {list(value.strides)} align={value.layout.alignment}"
            return text

        lines = [f"input {in_memory(value)}" for value in self.as_written.inputs]
        for op in without_rescaling(self.as_written):
            operands = " ".join(refer(value) for value in op.inputs)
            dims = f" {list(op.dims)}" if op.dims else ""
            dims += f" by {op.numbers}" if op.amounts else ""
            if op.is_approximate and op.is_matmul:
                dims += " with fast sums" if op.inputs[0].dtype.is_float8 else " in tf32"
            results = ", ".join(f"{refer(each)} {each.dtype.value}" for each in op.outputs)
            lines.append(f"{results} = {op.name} {operands}{dims}")
            if op.is_attention:
                lines += (f"  {each}" for each in Problem(body_of(op), self.target).description)
        return lines + [f"output {in_memory(output)}" for output in self.as_written.outputs]

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self.description).encode()).hexdigest()[:16]

    @property
    def name(self) -> str:
        """A name for people to read: the ops, the first output's shape and dtype, and the key."""
        output = self.as_written.outputs[0]
        shape = "x".join(map(str, output.shape)) or "scalar"
        return f"{fusion_label(self.as_written)}-{shape}-{output.dtype.value}-{self.key}"
