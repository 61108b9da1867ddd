"""Builds a plan's kernels, and strings them into one straight-line Python function.

def run(v0, v1):
    stream = current_stream()
    v2 = allocate3()
    launch4(stream, address(v0), address(v1), address(v2))
    totals.launches += 1
    return finish5([v2])
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from compiler.codegen.kernel import Kernel
from compiler.heuristics.scheduler import Chain, Implementation, LibraryCall, NoWork
from compiler.ir.delegated import DELEGATED
from compiler.ir.graph import Fusion, Operation, Scalar, Tensor, Value
from compiler.ir.matmuls import MATMULS, operand_orders
from compiler.ir.operations import viewed
from compiler.matmul_cutlass.gemm import Gemm
from compiler.passes.concretize import ArraySpec
from compiler.passes.segment import Segment
from compiler.pipeline import Plan
from compiler.runtime.arrays import Allocator, Array, Library, PyTorch
from compiler.runtime.build.threads import Builds
from compiler.runtime.counters import TOTALS
from compiler.runtime.delegates import delegate
from compiler.runtime.scalars import ScalarProgram
from compiler.runtime.straight_line import define

Finish = Callable[[list[Array]], Array]  # arranges the outputs as the caller expects them


def link(
    plan: Plan,
    library: Library,
    finish: Finish,
    allocator: Allocator | None = None,
    draw_seed: Callable[[], Array] | None = None,
) -> Callable[..., Array]:
    if len(plan.parts) > 1:
        with Builds() as builds:
            for each in builds.start(plan):
                each.result()
    linker = _Linker(plan, library, allocator or library.allocator)
    linker.scalars()
    linker.check_divisors()
    if plan.fusion.seed is not None:
        draw = linker.bind("draw_seed", draw_seed or library.draw_seed)
        linker.lines.append(f"{linker.spell([plan.fusion.seed])} = {draw}()")
    for target in plan.fusion.updates().values():
        claim = linker.bind("claim", library.claim_for_writing)
        linker.lines.append(f"{claim}({linker.spell([target])})")
    last_reader = {value: step for step, _ in plan.steps for value in step.inputs}
    returned = set(plan.fusion.outputs)
    for segment, choice in plan.steps:
        linker.step(segment, choice.implementation)
        linker.free(v for v in segment.inputs if last_reader[v] is segment and v not in returned)
    return linker.function(finish)


class _Linker:
    def __init__(self, plan: Plan, library: Library, allocator: Allocator) -> None:
        self.plan, self.library, self.allocator = plan, library, allocator
        self.names = {value: f"v{place}" for place, value in enumerate(plan.fusion.inputs)}
        self.addresses: dict[Value, str] = {}  # of the views that kernels write
        self.lines = ["stream = current_stream()"]
        self.launches, self.updates = 0, plan.fusion.updates()
        self.scope: dict[str, object] = {
            "address": library.address_reader(),
            "current_stream": library.stream_reader(),
            "totals": TOTALS,
        }

    def spell(self, values: Iterable[Value]) -> str:
        return ", ".join(self.names.setdefault(v, f"v{len(self.names)}") for v in values)

    def bind(self, role: str, function: object) -> str:
        name = f"{role}{len(self.scope)}"
        self.scope[name] = function
        return name

    def scalars(self) -> None:
        read = dict.fromkeys(value for segment, _ in self.plan.steps for value in segment.inputs)
        results = [value for value in read if isinstance(value, Scalar)]
        if results:
            program = ScalarProgram(results)
            call = f"{self.bind('scalars', program.run)}({self.spell(program.inputs)})"
            self.lines.append(f"{self.spell(results)}, = {call}")

    def check_divisors(self) -> None:
        """Of the integer tensors that are divided by a number."""
        divisors = dict.fromkeys(
            op.integer_divisor
            for op in self.plan.fusion.operations()
            if isinstance(op.output, Tensor) and op.output.size
        )
        for divisor in (e for e in divisors if isinstance(e, Scalar) and not e.constant):
            report = self.bind("report_zero_divisor", self.library.report_zero_divisor)
            number = self.spell([divisor]) if divisor.constant is None else 0
            self.lines.append(f"if not {number}: {report}()")

    def step(self, segment: Segment, implementation: Implementation) -> None:
        if isinstance(implementation, LibraryCall):
            self.library_call(segment)
        elif isinstance(implementation, Chain):
            self.chain(segment, implementation)
        else:
            spent = implementation.overwrites if isinstance(implementation, Kernel) else {}
            self.allocate(segment.outputs, {n: segment.inputs[m] for n, m in spent.items()})
            if not isinstance(implementation, NoWork):
                self.launch(implementation, [*segment.inputs, *segment.outputs])

    def allocate(self, outputs: Iterable[Tensor], spent: Mapping[int, Value]) -> None:
        for place, output in enumerate(outputs):
            if output in self.addresses:
                continue
            if output in self.updates:
                memory = self.spell([self.updates[output]])
            elif place in spent:
                assert isinstance(self.library, PyTorch), "only compiled models reuse memory"
                view = self.bind("view", self.library.viewer())
                memory = (
                    f"{view}({self.spell([spent[place]])}, {output.shape}, {output.strides}, 0)"
                )
            else:
                memory = f"{self.bind('allocate', self.allocator(ArraySpec.of(output)))}()"
            self.lines.append(f"{self.spell([output])} = {memory}")

    def launch(self, implementation: Kernel | Gemm, values: Iterable[Value]) -> None:
        arguments = [
            self.addresses.get(value) or f"address({self.names[value]})"
            if isinstance(value, Tensor)
            else self.names[value]
            for value in values
        ]
        launch = self.bind("launch", self.plan.device.load(implementation))
        self.lines.append(f"{launch}(stream, {', '.join(arguments)})")
        self.launches += 1

    def share_names(self, inner: Fusion, segment: Segment) -> None:
        for ours, theirs in zip(
            [*inner.inputs, *inner.outputs], [*segment.inputs, *segment.outputs], strict=True
        ):
            self.names[ours] = self.spell([theirs])

    def chain(self, segment: Segment, chain: Chain) -> None:
        outputs = dict(zip(chain.fusion.outputs, segment.outputs, strict=True))
        outer = dict(zip(chain.fusion.inputs, segment.inputs, strict=True))
        outer.update(outputs.items())
        made = [each for link in chain.links for each in link.outputs if each not in outputs]
        for view in (each for each in made if each.is_view):
            offset = view.layout.offset * view.dtype.itemsize
            self.addresses[view] = f"address({self.spell([outputs[viewed(view)]])}) + {offset}"
        for link in chain.links:
            read = [outer.get(value, value) for value in link.inputs]
            written = [outputs.get(output, output) for output in link.outputs]
            self.step(Segment(link.kernel.fusion, read, written), link.kernel)
        self.free(each for each in made if not each.is_view)

    def library_call(self, segment: Segment) -> None:
        """Views and at most one other op, by the caller's array library."""
        inner = segment.fusion
        self.share_names(inner, segment)
        for op in inner.operations():
            result, (first, *others) = self.spell([op.output]), op.tensor_inputs
            if op.name in MATMULS:
                orders = operand_orders(op.name, first.rank, others[0].rank)
                factors = ", ".join(map(self.permuted, op.tensor_inputs, orders))
                operands = f"{factors}, {self.spell(others[1:]) or None}"
                allocate = self.bind("allocate", self.allocator(ArraySpec.of(inner.outputs[0])))
                matmul = self.bind("matmul", self.library.matmul)
                self.lines.append(f"{matmul}({operands}, {result} := {allocate}())")
                self.launches += 1
            elif op.name in DELEGATED:
                function = self.bind(op.name, delegate(op, self.library))
                self.lines.append(f"{result} = {function}({self.spell(op.inputs)})")
                self.launches += 1
            else:
                self.lines.append(f"{result} = {self.view(op, self.spell([first]))}")
        self.free(op.output for op in inner.operations() if op.output not in inner.outputs)

    def permuted(self, tensor: Tensor, order: list[int]) -> str:
        name = self.spell([tensor])
        if order == sorted(order):
            return name
        return f"{name}.T" if tensor.rank == 2 else f"{name}.swapaxes(-1, -2)"

    def view(self, op: Operation, operand: str) -> str:
        assert isinstance(op.output, Tensor)
        numbers, key = list(map(int, op.numbers)), list[object]()
        match op.name:
            case "permute":
                permute = self.bind("permute", self.library.permute)
                return f"{permute}({operand}, {self.bind('dims', op.dims)})"
            case "expand":
                expand = self.bind("expand", self.library.expand)
                return f"{expand}({operand}, {self.bind('shape', op.output.shape)})"
            case "contiguous":
                return operand
            case "reshape":
                return f"{operand}.reshape({self.bind('shape', op.output.shape)})"
            case "slice":
                sizes = op.tensor_inputs[0].shape
                bounds = (slice(*numbers[3 * n : 3 * n + 3]) for n in range(len(sizes)))
                key += (slice(*each.indices(n)) for each, n in zip(bounds, sizes, strict=True))
            case _:
                mark = {"broadcast": None, "squeeze": 0}.get(op.name, sum(numbers))
                key += (mark if n in op.dims else slice(None) for n in range(max(op.dims) + 1))
        return f"{operand}[{self.bind('key', (*key, ...))}]"  # with `...`, NumPy gives an array

    def free(self, values: Iterable[Value]) -> None:
        temporaries = [value for value in values if isinstance(value, Tensor) and value.definition]
        if temporaries:
            self.lines.append(f"del {self.spell(temporaries)}")

    def function(self, finish: Finish) -> Callable[..., Array]:
        fusion = self.plan.fusion
        lines = [
            *self.lines,
            f"totals.launches += {self.launches}",
            f"return {self.bind('finish', finish)}([{self.spell(fusion.outputs)}])",
        ]
        return define(self.spell(fusion.inputs), lines, self.scope)
