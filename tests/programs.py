"""Random programs, each of which runs in eager PyTorch as it is drawn.

Values are small whole numbers and each op rounds to the program's dtype, so results are exact.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from hypothesis import strategies as st
from torch.nn import functional

from compiler import DataType, FusionDefinition, fuse, ops
from tests.tensors import laid_out

SIZES = [2, 3, 8, 1, 4, 5, 16, 9, 24, 33] * 3 + [0, 70]
DTYPES = [torch.float32, torch.bfloat16, torch.int8, torch.float64, torch.float16, torch.int64]
MOST_ELEMENTS = 20_000


@dataclass(frozen=True)
class Ref:
    """Stands for a value of the program in an op's arguments."""

    number: int


@dataclass
class Program:
    draw: object
    dtype: torch.dtype
    device: str
    values: list = field(default_factory=list)  # PyTorch's
    steps: list = field(default_factory=list)  # for each value: None for an input, or its op
    outputs: list = field(default_factory=list)
    updates: dict = field(default_factory=dict)  # from an input to its new value
    indices: tuple = ()  # the inputs that no other op may take, such as those that hold positions

    def pick(self, options):
        return self.draw(st.sampled_from(list(options)))

    def between(self, low, high):
        return self.draw(st.integers(low, high))

    def add(self, value, step=None):
        self.values.append(value)
        self.steps.append(step)
        return Ref(len(self.values) - 1)

    def op(self, value, name, *arguments):
        return self.add(value, (name, arguments))

    def input(self, shape, dtype=None):
        order = self.draw(st.just(range(len(shape))) | st.permutations(range(len(shape))))
        gaps = self.pick([0, 0, 0, 1, 8]), self.pick([0, 0, 0, 1, 4]), self.pick([1] * 5 + [2])
        own = [1 if self.between(0, 11) == 11 else size for size in shape]
        return self.add(laid_out(own, order, *gaps, dtype or self.dtype).expand(shape))

    def amounts(self, numbers):
        """Some of the numbers become scalar inputs."""
        at_run_time = self.between(0, 3) == 3
        return [self.add(n) if at_run_time and self.between(0, 1) else n for n in numbers]

    def tensors(self):
        return [
            Ref(number)
            for number, value in enumerate(self.values)
            if isinstance(value, torch.Tensor)
            and value.dtype == self.dtype
            and number not in self.indices
        ]

    def partner(self, fits, shape):
        """An earlier tensor whose shape fits, or a new input."""
        earlier = [ref for ref in self.tensors() if fits(tuple(self[ref].shape))]
        return self.pick(earlier[::-1]) if earlier and self.between(0, 2) else self.input(shape)

    def index(self, shape, size):
        positions = (laid_out(shape, range(len(shape)), dtype=torch.int64) * 7 + 3) % size
        ref = self.add(positions.to(self.pick([torch.int64, torch.int32])))
        self.indices = (*self.indices, ref.number)
        return self.shifted(ref) if self.between(0, 1) else ref

    def shifted(self, index):
        """The same positions, computed so that a lane which loaded no index would be far out."""
        far = self.add(self[index] + 1000)
        self.indices = (*self.indices, far.number, far.number + 1)
        return self.op(self[index], "sub", far, 1000)

    def __getitem__(self, ref):
        return self.values[ref.number]

    def _repr_pretty_(self, printer, cycle):
        """How Hypothesis shows a program that failed."""

        def describe(value, step):
            if step or not isinstance(value, torch.Tensor):
                return step or value
            return value.dtype, tuple(value.shape), value.stride(), value.storage_offset()

        lines = [
            f"{n}: {describe(*each)}"
            for n, each in enumerate(zip(self.values, self.steps, strict=True))
        ]
        printer.text("\n".join([*lines, f"return {self.outputs}, updating {self.updates}"]))

    @property
    def expected(self):
        return [self[ref] for ref in self.outputs]

    def returned(self, handles):
        """By a definition, in which an updated input comes back with its new values."""
        written = {handles[target.number]: new for target, new in self.updates.items()}
        return [self[written.get(handles[ref.number], ref)] for ref in self.outputs]

    def arguments(self):
        """Fresh copies of the inputs, with the same strides."""
        inputs = (value for value, step in zip(self.values, self.steps, strict=True) if not step)
        return [_copy(x, self.device) if isinstance(x, torch.Tensor) else x for x in inputs]

    def apply(self, front, inputs):
        """Every value, made with a frontend's ops."""
        handles, inputs = [], iter(inputs)

        def resolve(each):
            if isinstance(each, list):
                return [resolve(item) for item in each]
            return handles[each.number] if isinstance(each, Ref) else each

        for value, step in zip(self.values, self.steps, strict=True):
            if step is None:
                handles.append(next(inputs))
            else:
                name, *part = step[0] if isinstance(step[0], tuple) else [step[0]]
                result = getattr(front, name)(*map(resolve, step[1]))
                result = result[part[0]] if part else result
                handles.append(front.cast(result, DataType.named(value.dtype)))
        return handles

    def fused(self):
        def function(*inputs):
            handles = self.apply(ops, inputs)
            return [handles[ref.number] for ref in self.outputs]

        return fuse(function)

    def definition(self):
        """A `FusionDefinition` with symbolic sizes, and its handle for each value."""
        with FusionDefinition() as fd:
            inputs = [
                fd.define_tensor([1 if n == 1 else -1 for n in x.shape], dtype=x.dtype)
                if isinstance(x, torch.Tensor)
                else fd.define_scalar(DataType.of_number(x))
                for x, step in zip(self.values, self.steps, strict=True)
                if not step
            ]
            handles = self.apply(fd.ops, inputs)
            for ref in self.outputs:
                fd.add_output(handles[ref.number])
            for target, ref in self.updates.items():
                fd.add_output(handles[ref.number], handles[target.number])
        return fd, handles


def _copy(x, device):
    memory = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device, copy=True)
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())


def _binary(p, ref, x):
    def fits(shape):
        pairs = zip(shape[::-1], x.shape[::-1], strict=False)
        sizes = [(a, b) for a, b in pairs if a != b]
        return (
            all(1 in pair for pair in sizes) and math.prod(shape) * x.numel() < MOST_ELEMENTS**1.5
        )

    own = [p.pick([n, n, n, 1]) for n in x.shape][p.pick([0, 0, x.ndim // 2]) :]
    names = ["add", "sub", "maximum"][: 3 - p.dtype.is_complex]
    other, name = p.partner(fits, own), p.pick(names)
    return p.op(getattr(torch, name)(x, p[other]), name, ref, other)


def _unary(p, ref, x):
    name = p.pick(["neg", "abs", "segment_set", "neg"])
    return p.op(getattr(torch, name, torch.clone)(x), name, ref)


def _permute(p, ref, x):
    dims = p.draw(st.permutations(range(x.ndim)))
    return p.op(x.permute(dims), "permute", ref, dims)


def _stride_order(p, ref, x):
    return p.op(x.clone(), "stride_order", ref, p.draw(st.permutations(range(x.ndim))))


def _expand(p, ref, x):
    place = p.between(0, x.ndim)
    widened = p.op(x.unsqueeze(place), "broadcast", ref, [n == place for n in range(x.ndim + 1)])
    shape = [
        p.pick([3, 1, 8, 0, 2]) if n == 1 and p.between(0, 1) else -1 for n in p[widened].shape
    ]
    return p.op(p[widened].expand(shape), "expand", widened, p.amounts(shape))


def _squeeze(p, ref, x):
    dims = [n for n, size in enumerate(x.shape) if size == 1]
    return p.op(x.squeeze(dims), "squeeze", ref, dims)


def _reshape(p, ref, x):
    shape, rest = [], x.numel()
    for _ in range(p.between(0, 3)):
        shape.append(p.pick([n for n in range(70, 0, -1) if rest % n == 0 and n != rest] or [1]))
        rest //= shape[-1]
    shape = p.draw(st.permutations([*shape, rest]))
    given = [
        -1 if n == 0 and x.numel() and p.between(0, 1) else size for n, size in enumerate(shape)
    ]
    return p.op(x.reshape(shape), "reshape", ref, p.amounts(given))


def _slice(p, ref, x):
    starts = [p.pick([0, 0, size // 2, min(1, size), 8, 0]) for size in x.shape]
    ends = [
        max(p.pick([n, n, n - 1, n // 2, n + 5]), s) for s, n in zip(starts, x.shape, strict=True)
    ]
    result = x[tuple(map(slice, starts, ends))]
    return p.op(result, "slice", ref, p.amounts(starts), p.amounts(ends))


def _select(p, ref, x, dim):
    index = p.between(-x.shape[dim], x.shape[dim] - 1)
    return p.op(x.select(dim, index), "select", ref, *p.amounts([index]), dim)


def _pad(p, ref, x):
    widths = []
    for size in x.shape[::-1][: p.between(1, 3)]:
        before = p.pick([1, 0, 8, 3, -min(size, 1)])
        widths += [before, p.pick([1, 0, 8, 2, -min(size + min(before, 0), 2)])]
    fill = p.pick([0, 5])
    given = p.amounts(widths), *p.amounts([torch.tensor(fill, dtype=p.dtype).item()])
    return p.op(functional.pad(x, widths, value=fill), "pad", ref, *given)


def _cat(p, ref, x, dim):
    def others(shape):
        return [size for n, size in enumerate(shape) if n != dim], len(shape)

    parts = [ref]
    for _ in range(p.between(1, 2)):
        own = [p.pick(SIZES) if n == dim else size for n, size in enumerate(x.shape)]
        parts.insert(p.between(0, 1), p.partner(lambda s: others(s) == others(x.shape), own))
    return p.op(torch.cat([p[part] for part in parts], dim), "cat", parts, dim)


def _look_up(p, ref, x, dim):
    name, count = p.pick(["index_select", "gather", "take_along_axis"]), p.pick(SIZES)
    if name == "index_select":
        index = p.index([count], x.shape[dim])
        return p.op(x.index_select(dim, p[index]), name, ref, index, dim)
    shape = [count if n == dim else p.pick([size, min(size, 1)]) for n, size in enumerate(x.shape)]
    index = p.index(shape, x.shape[dim])
    if name == "gather":
        return p.op(x.gather(dim, p[index].long()), name, ref, index, dim)
    shape = [count if n == dim else size for n, size in enumerate(x.shape)]
    return p.op(x.gather(dim, p[index].long().expand(shape)), name, ref, index, dim)


def _made(p, ref, x):
    dtype = DataType.named(p.dtype)
    if x.ndim and p.between(0, 1):
        count = min(x.shape[-1], 100)
        return p.op(torch.arange(count).to(p.dtype), "iota", *p.amounts([count]), None, None, dtype)
    return p.op(torch.full_like(x, 3), "full", p.amounts(x.shape), 3, dtype)


def _reduce(p, ref, x):
    dims = sorted(p.draw(st.sets(st.integers(0, x.ndim - 1), min_size=1))) if x.ndim else None
    name, keepdim = p.pick(["sum", "max", "min", "prod"]), bool(p.between(0, 1))
    if name == "sum" or x.numel() == 0:
        clamped = p.op(x.clamp(-9, 9), "clamp", ref, -9, 9)
        total = p[clamped].double().sum(dims, keepdim)
        total = total if p.dtype.is_floating_point else total.long()
        return p.op(total.to(p.dtype), "sum", clamped, dims, keepdim)
    if name == "prod":
        signs = p.op(x.sign(), "sign", ref)
        result = p[signs]
        for dim in (dims or [])[::-1]:
            result = result.prod(dim, keepdim)
        return p.op(result.to(p.dtype), "prod", signs, dims, keepdim)
    return p.op(getattr(torch, f"a{name}")(x, dims or [], keepdim), name, ref, dims, keepdim)


def _position(p, ref, x, dim):
    name = p.pick(["argmax", "argmin"])
    return p.op(getattr(torch, name)(x, dim, True).to(p.dtype), name, ref, dim, True)


def _matmul(p, ref, x):
    if x.ndim == 0 or p.dtype not in (torch.float32, torch.float64):
        return ref
    other = p.partner(lambda s: len(s) == 2 and s[0] == x.shape[-1], [x.shape[-1], p.pick(SIZES)])
    a, b = (
        p.op(p[each].sign(), "sign", each) if p.steps[each.number] else each
        for each in (ref, other)
    )
    return p.op(p[a] @ p[b], "matmul", a, b)


def _scan(p, ref, x, dim):
    name = p.pick(["cumsum", "cummax", "cummin"])
    if name != "cumsum":
        return p.op(getattr(torch, name)(x, dim).values, name, ref, dim)
    clamped = p.op(x.clamp(-9, 9), "clamp", ref, -9, 9)
    total = p[clamped].double().cumsum(dim)
    total = total if p.dtype.is_floating_point else total.long()
    return p.op(total.to(p.dtype), name, clamped, dim)


def _sort(p, ref, x, dim):
    descending = bool(p.between(0, 1))
    places = x.argsort(dim=dim, descending=descending, stable=True)
    return p.op(places.to(p.dtype), "argsort", ref, dim, descending)


def _scatter(p, ref, x, dim):
    """On a CPU, PyTorch's last write to a place stays too."""
    shape = [
        p.pick([1, 3, 8] if n == dim else [size, size, size // 2]) for n, size in enumerate(x.shape)
    ]
    index, source = p.index(shape, x.shape[dim]), p.partner(lambda s: list(s) == shape, shape)
    return p.op(x.scatter(dim, p[index].long(), p[source]), "scatter", ref, index, source, dim)


def _top(p, ref, x, dim):
    k, largest = p.between(1, min(x.shape[dim], 9)), bool(p.between(0, 1))
    places = x.argsort(dim=dim, descending=largest, stable=True).narrow(dim, 0, k)
    part = p.between(0, 1)
    result = places.to(p.dtype) if part else x.gather(dim, places)
    return p.op(result, ("topk", part), ref, *p.amounts([k]), dim, largest)


def _scatter_many(p, ref, x, dim):
    """Up to thousands of values for a place, so that every way to fold them is drawn."""
    most = max(MOST_ELEMENTS // max(x.numel() // x.shape[dim], 1), 1)
    count, name = (
        min(p.pick([3, 40, 700, 5000]), most),
        p.pick(["index_add", "sum", "amax", "amin"]),
    )
    shape = [count if n == dim else size for n, size in enumerate(x.shape)]
    source, target = p.input(shape), p.op(x.clamp(-9, 9), "clamp", ref, -9, 9)
    wide = [
        p[each].to(torch.float64 if p.dtype.is_floating_point else torch.int64)
        for each in (target, source)
    ]
    if name == "index_add":
        index = p.index([count], x.shape[dim])
        return p.op(
            wide[0].index_add(dim, p[index], wide[1]).to(p.dtype), name, target, dim, index, source
        )
    index = p.index(shape, x.shape[dim])
    result = wide[0].scatter_reduce(dim, p[index].long(), wide[1], name)
    return p.op(result.to(p.dtype), "scatter_reduce", target, dim, index, source, name)


def _rearrange(p, ref, x, dim):
    name, shift = p.pick(["flip", "roll", "reflection_pad", "replication_pad"]), p.between(-9, 9)
    if name == "flip":
        return p.op(x.flip(dim), name, ref, dim)
    if name == "roll":
        return p.op(x.roll(shift, dim), name, ref, *p.amounts([shift]), dim)
    widths = [p.between(0, min(x.shape[dim] - 1, 9)) for _ in range(2)]
    places = np.pad(range(x.shape[dim]), widths, "reflect" if name == "reflection_pad" else "edge")
    result = x.index_select(dim, torch.tensor(places))
    return p.op(result, name, ref, [0, 0] * (x.ndim - 1 - dim) + widths)


def _window(p, ref, x):
    """Sums are of few small terms, and any mean is over a power of two, so all are exact."""
    axes = x.ndim - 2
    if not (1 <= axes <= 3 and x.numel() and p.dtype.is_floating_point):
        return ref
    small, sizes = p.op(x.clamp(-2, 2), "clamp", ref, -2, 2), x.shape[2:]
    small, x = (ref, x) if not p.steps[ref.number] else (small, p[small])
    name = p.pick(["max_pool", "conv", "avg_pool", "adaptive_max_pool", "interpolate"])
    taps = [p.between(1, min(size, 4)) for size in sizes]
    steps, padding = [p.between(1, 3) for _ in sizes], [p.between(0, n // 2) for n in taps]
    if name == "interpolate":
        settings = [[p.pick([2 * size, size + 3, size // 2 + 1]) for size in sizes]]
    elif name == "adaptive_max_pool":
        settings = [taps]
    elif name == "conv":
        channels = x.shape[1] * p.pick([1, 1, 2])
        weight, bias = p.input([channels, 1, *taps]), p.input([channels])
        settings = [weight, bias, steps, padding, 1, x.shape[1]]
    else:
        ceil_mode = bool(p.between(0, 1))
        more = [1, ceil_mode] if name == "max_pool" else [ceil_mode, True, 4]
        settings = [taps, steps, padding, *more]
    if name == "avg_pool" and axes == 1:  # for which PyTorch takes no divisor
        return ref
    name += f"{axes}d" * (name != "interpolate")
    wide = (p[each].double() if isinstance(each, Ref) else each for each in settings)
    return p.op(
        getattr(functional, name)(x.float().double(), *wide).to(p.dtype), name, small, *settings
    )


def _triu(p, ref, x):
    diagonal = p.between(-2, 2)
    return p.op(x.triu(diagonal), "triu", ref, diagonal) if x.ndim > 1 else ref


def _on_an_axis(rule, needs_elements):
    def apply(p, ref, x):
        dims = [n for n, size in enumerate(x.shape) if size or not needs_elements]
        return rule(p, ref, x, p.pick(dims)) if dims else ref

    return apply


def _with_axes(rule):
    return lambda p, ref, x: rule(p, ref, x) if x.ndim else ref


ONE_KERNEL = (
    *(_binary, _permute, _reshape, _slice, _with_axes(_pad), _on_an_axis(_cat, False), _binary),
    *(_on_an_axis(_look_up, True), _on_an_axis(_select, True), _stride_order, _expand, _squeeze),
    *(_made, _unary, _reduce, _on_an_axis(_position, True), _reduce),
)


JOINING = (
    *(_with_axes(_pad), _on_an_axis(_cat, False), _binary, _reshape) * 2,
    *(_permute, _stride_order, _expand, _squeeze, _slice),
)


def _spread_back(p, ref, x):
    """A reduction that is moved about, and then meets its operand again."""
    if x.ndim < 2 or not x.numel():
        return ref
    dims = sorted(p.draw(st.sets(st.integers(0, x.ndim - 1), min_size=1, max_size=x.ndim - 1)))
    result = p.op(x.amax(dims, True), "max", ref, dims, True)
    shape = list(p[result].shape)
    for rule in p.draw(st.lists(st.sampled_from([_permute, _reshape, _rolled]), max_size=2)):
        result = rule(p, result, p[result])
    result = p.op(p[result].reshape(shape), "reshape", result, shape)
    return p.op(x - p[result], "sub", ref, result)


def _rolled(p, ref, x):
    if not x.ndim:
        return ref
    dim = p.between(0, x.ndim - 1)
    cut = p.between(0, x.shape[dim])
    starts, ends = [0] * x.ndim, list(x.shape)
    head = p.op(x.narrow(dim, 0, cut), "slice", ref, starts, [*ends[:dim], cut, *ends[dim + 1 :]])
    rest = x.narrow(dim, cut, x.shape[dim] - cut)
    tail = p.op(rest, "slice", ref, [*starts[:dim], cut, *starts[dim + 1 :]], ends)
    return p.op(torch.cat([p[tail], p[head]], dim), "cat", [tail, head], dim)


AROUND_REDUCTIONS = (*ONE_KERNEL, *(_spread_back, _reduce, _binary) * 4, _permute, _reshape)
UNORDERED = (
    *JOINING,
    *(_on_an_axis(_look_up, True), _on_an_axis(_select, True), _on_an_axis(_scatter, True), _triu),
    *[_on_an_axis(lambda p, ref, x, dim: p.op(x.sum(dim, True), "sum", ref, dim, True), False)] * 4,
)
_ORDERING = (_on_an_axis(_scan, False), _on_an_axis(_sort, False), _on_an_axis(_scatter, True))
ANY = (*ONE_KERNEL, _matmul, *_ORDERING, _triu)
_INDEXED = [_on_an_axis(rule, True) for rule in (_top, _scatter_many, _rearrange)]
COLLECTIVES = (*_ORDERING, *_INDEXED, _binary, _permute, _reshape, _slice, _reduce)
WINDOWS = (*[_window] * 5, _INDEXED[-1], _binary, _unary, _stride_order, _slice, _reduce)


@st.composite
def programs(
    draw,
    device="cpu",
    rules=ANY,
    in_place=False,
    dtypes=DTYPES,
    ranks=(2, 3, 1, 2, 4, 0),
):
    p = Program(draw, draw(st.sampled_from(dtypes)), device)
    shape = [p.pick(SIZES) for _ in range(p.pick(ranks))]
    while math.prod(shape) > MOST_ELEMENTS // 4:
        shape.pop(0)
    p.input(shape)
    return _grown(p, rules, 8, in_place)


@st.composite
def epilogues(draw, device):
    """A product that CUTLASS can read, and then mostly ops that an epilogue can hold."""
    p = Program(draw, draw(st.sampled_from([torch.bfloat16, torch.float16])), device)
    *rows, n = (p.pick([2, 3, 8, 1, 16, 24, 33, 70]) for _ in range(p.pick([2, 3, 2, 4])))
    rows[:-1] = (min(size, 3) for size in rows[:-1])
    if math.prod(rows) * n > MOST_ELEMENTS:
        rows.pop(0)
    x, w = (
        p.add(laid_out(s, range(len(s)), dtype=p.dtype).sign()) for s in ([*rows, 264], [n, 264])
    )
    biases = [p.input([n])] if p.between(0, 1) else []
    exact = functional.linear(*(p[each].double() for each in (x, w, *biases)))
    p.op(exact.to(p.dtype), "linear", x, w, *biases)
    p.indices = (x.number, w.number)
    elementwise = (_binary, _binary, _binary, _permute, _reshape, _stride_order, _squeeze)
    return _grown(p, (*elementwise * 3, *ONE_KERNEL), 6, in_place=True)


def _grown(p, rules, most_ops, in_place):
    for _ in range(p.between(1, most_ops)):
        small = [ref for ref in p.tensors() if p[ref].numel() <= MOST_ELEMENTS and p[ref].ndim < 6]
        ref = small[-1] if p.between(0, 3) < 3 else p.pick(small)
        p.pick(rules)(p, ref, p[ref])
    tensors = p.tensors()
    p.outputs = [tensors[-1], *(p.pick(tensors) for _ in range(p.pick([0, 0, 1, 2])))]
    for target in (ref for ref in tensors if in_place and not p.steps[ref.number]):
        fitting = [ref for ref in tensors if p[ref].shape == p[target].shape and ref != target]
        if fitting and 0 not in p[target].stride() and p.between(0, 1):
            p.updates[target] = p.pick(fitting[::-1])
    return p
