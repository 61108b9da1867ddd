"""Prints a fusion as text, with the same names for its values as its generated kernel has."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence

from compiler.ir.domain import IterDomain, ParallelType
from compiler.ir.graph import Amount, Fusion, Scalar, Tensor, Value
from compiler.ir.model import Foreign, Model
from compiler.ir.ops.attention import body_of
from compiler.ir.ops.imported import Composite, LibraryCall
from compiler.ir.ops.views import TO_THE_END
from compiler.ir.rescaling import without_rescaling
from compiler.ir.sizes import is_symbolic


def value_names(fusion: Fusion | Model) -> dict[Value, str]:
    """Names a fusion's values in one sequence: T0, T1, ... for tensors, s2, s3, ... for scalars."""
    values = [*fusion.inputs, *(each for op in fusion.operations() for each in op.outputs)]
    return {
        value: f"{'T' if isinstance(value, Tensor) else 's'}{number}"
        for number, value in enumerate(values)
    }


def format_fusion(fusion: Fusion | Model) -> str:
    """The fusion as text, one line per value, such as `T2: float32[i512, r64] = sum(T1, dims=[1])`.

    An axis is its kind (iteration, broadcast, reduction or symbolic) and its size, or `?`.
    """
    names = value_names(fusion)

    def operand(value: Value) -> str:
        if isinstance(value, Scalar) and value.constant is not None:
            return repr(value.constant)
        return names[value]

    def amount(number: Amount) -> str:
        if isinstance(number, Scalar):
            return operand(number)
        return "end" if number == TO_THE_END else repr(number)

    lines, outputs = [], set(fusion.outputs)
    for value, name in names.items():
        source = "input"
        if (definition := value.definition) is not None:
            arguments = [operand(each) for each in definition.inputs]
            if isinstance(definition.kind, Composite | LibraryCall):
                arguments = definition.kind.arguments.spelled(arguments)
            arguments += [f"dims={list(definition.dims)}"] if definition.dims else []
            if definition.amounts and not definition.is_attention:
                arguments.append(f"[{', '.join(map(amount, definition.amounts))}]")
            source = f"{'extern ' * definition.is_extern}{definition.name}({', '.join(arguments)})"
            if len(definition.outputs) > 1:
                source += f"[{definition.outputs.index(value)}]"
        if isinstance(value, Scalar):
            kind = "foreign" if isinstance(value, Foreign) else value.dtype.value
            lines.append(f"{name}: {kind} = {source}")
            continue
        in_memory = definition is None or value in outputs
        notes = "".join(f"  {note}" for note in _notes(value, in_memory, names))
        lines.append(f"{name}: {value.dtype.value}{_format_axes(value.logical)} = {source}{notes}")
        if definition and definition.is_attention and value is definition.outputs[-1]:
            lines.append(textwrap.indent(format_fusion(body_of(definition)), "    "))
    lines.append(f"return {', '.join(names[output] for output in fusion.outputs)}")
    return "\n".join(lines)


def _notes(tensor: Tensor, in_memory: bool, names: Mapping[Value, str]) -> list[str]:
    """The annotations after a tensor's line: its strides, memory type, loops and so on."""
    notes = []
    if (in_memory or tensor.eager_strides) and tensor.allocation is not None:
        notes.append(f"strides={list(tensor.strides)}")
    if tensor.memory is not None:
        notes.append(f"memory={tensor.memory.value}")
    if tensor.definition is not None and tensor.definition.instruction:
        order = [tensor.axes.index(axis) for axis in tensor.layout.axes]
        notes.append(f"allocation={order}  ({tensor.definition.instruction})")
    staged = tensor.definition is not None and (in_memory or tensor.memory or tensor.is_reduction)
    parallel = any(axis.parallel is not ParallelType.serial for axis in tensor.loop.axes)
    if staged and (parallel or tuple(tensor.loop.axes) != tensor.logical):
        notes.append(f"loop={_format_axes(tensor.loop.axes, show_parallel=True)}")
    notes += (f"({note})" for note in tensor.stand_ins)
    if tensor.persistence is not None:
        persistent = ", ".join(names[each] for each in tensor.persistence.tensors)
        notes.append(f"persistent={tensor.persistence.memory.value}[{persistent}]")
    if tensor.definition is not None and tensor.definition.is_approximate:
        notes.append("(approximate)")
    if tensor.shared_transpose is not None:
        notes.append(
            f"transposed_in={_format_axes(tensor.shared_transpose.loop.axes, show_parallel=True)}"
        )
    return notes


def _format_axes(axes: Sequence[IterDomain], show_parallel: bool = False) -> str:
    def format_axis(axis: IterDomain) -> str:
        size = axis.extent()
        text = axis.kind.value + (
            "?" if size is None else f"({size!r})" if is_symbolic(size) else str(size)
        )
        parallel = show_parallel and axis.parallel is not ParallelType.serial
        return f"{text}:{axis.parallel.name}" if parallel else text

    return f"[{', '.join(map(format_axis, axes))}]"


def fusion_label(fusion: Fusion) -> str:
    """A short name for a fusion, such as `add_gelu`, from its first three distinctive ops."""
    names = dict.fromkeys(op.name for op in without_rescaling(fusion) or fusion.operations())
    telling = [name for name in names if name not in ("cast", "set", "broadcast", "permute")]
    return "_".join((telling or list(names))[:3])
