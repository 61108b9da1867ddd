"""PyTorch's tensors, on a GPU or on the CPU."""

from __future__ import annotations

import functools
import math
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import astuple
from types import ModuleType
from typing import Any

import numpy as np

from compiler.errors import InputError, PlacementError, ZeroDivisorError
from compiler.ir.array_spec import ArraySpec
from compiler.ir.dtypes import DataType, Number
from compiler.ir.graph import MAX_ALIGNMENT, Operation, as_tensor, span_of
from compiler.ir.ops.convolutions import Slide, has_channels_last, slides_of
from compiler.ir.ops.record import PortableExtern
from compiler.ir.reference import Values
from compiler.ir.tf32 import Tf32
from compiler.runtime.arrays.library import Array, Library, Shape, as_dtype

# If a tensor's storage was freed, its `data_ptr` is only its offset. So an address above this is
# real, and a lower one needs the slower test of `has_memory`.
PAST_ANY_OFFSET = 2**40


class _Thread(threading.local):
    def __init__(self) -> None:
        self.token = object()  # unlike a thread's number, it is never given to another


_THREAD = _Thread()


def has_memory(tensor: Array) -> bool:
    """Whether a tensor's elements really lie at its address, where a kernel can read them."""
    if PyTorch.is_wrapper(type(tensor)):
        return False
    try:
        storage = tensor.untyped_storage()
        start, size = storage.data_ptr(), storage.nbytes()
    except (RuntimeError, NotImplementedError):  # as for the wrappers of vmap and grad
        return False
    end = tensor.storage_offset() + span_of(tensor.shape, tensor.stride())[1]
    return not tensor.numel() or bool(start and end * tensor.itemsize <= size)


def copy_into(target: Array, source: Array) -> Array:
    """Fills and returns `target`. Along an axis with a stride of 0, it takes the first values."""
    distinct = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    target[distinct] = source[distinct]
    return target


def tracked_places(arguments: Sequence[object]) -> tuple[int, ...]:
    """The places of the arguments for which autograd would now record a call."""
    places = tuple(n for n, each in enumerate(arguments) if getattr(each, "requires_grad", False))
    return places if places and sys.modules["torch"].is_grad_enabled() else ()


def refuse_tangents(arguments: Sequence[object]) -> None:
    """Raises if forward-mode AD is following any of these."""
    torch = sys.modules["torch"]
    tensors = (each for each in arguments if isinstance(each, torch.Tensor))
    if any(torch.autograd.forward_ad.unpack_dual(each).tangent is not None for each in tensors):
        raise InputError("a fusion has no forward-mode derivative: pass the primal")


def is_traced(arguments: Sequence[object]) -> bool:
    """Whether a call is made under one of PyTorch's tracers or transforms, or on their tensors."""
    has_others = any(hasattr(type(each), "__array_function__") for each in arguments)
    if (torch := sys.modules.get("torch")) is None or has_others:  # NumPy's arrays, or CuPy's
        return False
    core, tensors = torch._C, (each for each in arguments if isinstance(each, torch.Tensor))
    if core._is_tracing() or core._are_functorch_transforms_active() or _has_a_tracers_mode(core):
        return True
    return any(
        isinstance(each, torch._subclasses.FakeTensor)
        or core._functorch.is_legacy_batchedtensor(each)
        for each in tensors
    )


def _has_a_tracers_mode(core: ModuleType) -> bool:
    """Whether one of the active modes is a tracer's, and not one that only observes."""
    keys = core._TorchDispatchModeKey
    is_before_dispatch = core._dispatch_tls_is_dispatch_key_included(core.DispatchKey.PreDispatch)
    modes = map(core._get_dispatch_mode, (keys.PROXY, keys.FAKE, keys.FUNCTIONAL))
    return bool(is_before_dispatch or any(modes))


class PyTorch(Library):
    name = "torch"

    @classmethod
    def holding(cls, array: Array) -> Library:
        if array.device.type not in ("cpu", "cuda"):
            raise PlacementError(f"tensors on {array.device} are not supported: use cpu or cuda")
        if str(array.layout) != "torch.strided" or array.is_nested:
            raise InputError("sparse and nested tensors are not supported: make this one dense")
        if not has_memory(array):
            raise InputError(
                f"this {type(array).__name__} has no memory of its own, as a DTensor "
                "or one whose storage was freed: pass a plain tensor, such as its to_local()"
            )
        if array.is_neg():
            raise InputError("this tensor's negation is still pending: pass its resolve_neg()")
        if array.is_conj():
            raise InputError("this tensor's conjugation is still pending: pass its resolve_conj()")
        return cls(array.device.index if array.is_cuda else None)

    @staticmethod
    def on(tensors: Sequence[Array]) -> PyTorch:
        """The library on the one device of some tensors, which may be fake."""
        devices = sorted({each.device for each in tensors}, key=str)
        if len(devices) > 1 or devices[0].type not in ("cpu", "cuda"):
            names = " and ".join(map(str, devices))
            raise PlacementError(f"tensors must be on the CPU or on one GPU, and not on {names}")
        return PyTorch(devices[0].index if devices[0].type == "cuda" else None)

    @staticmethod
    def is_wrapper(kind: Any) -> bool:
        return kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__

    @staticmethod
    def signature(array: Array) -> Hashable:
        address = array.data_ptr()
        return (
            array.__class__,
            array.shape,
            array.stride(),
            array.dtype,
            array.is_cuda and array.get_device() + 1,  # quicker to hash than its device
            array.requires_grad,
            address % 16,
            address > PAST_ANY_OFFSET or has_memory(array),
            array.is_neg() or array.is_conj(),
        )

    @property
    def array_class(self) -> type:
        kind: type = self.module.Tensor
        return kind

    def mode_reader(self) -> Callable[[Sequence[object]], Hashable]:
        torch, core = self.module, self.module._C
        forward, may_autocast = torch.autograd.forward_ad, core._is_any_autocast_enabled
        dispatch_modes, function_modes = (
            core._len_torch_dispatch_stack,
            core._len_torch_function_stack,
        )
        is_jit_tracing, tracks_gradients = core._is_tracing, core.is_grad_enabled
        is_transformed = core._are_functorch_transforms_active

        def read(arguments: Sequence[object]) -> Hashable:
            has_modes = dispatch_modes() or function_modes()
            if is_jit_tracing() or is_transformed() or (has_modes and _has_a_tracers_mode(core)):
                raise InputError(
                    "this works on real tensors, and not under a tracer or a transform"
                )
            if forward._current_level >= 0:
                refuse_tangents(arguments)
            return (self._autocast(), tracks_gradients()) if may_autocast() else tracks_gradients()

        return read

    def mode_tests(self, arguments: Sequence[object]) -> tuple[list[str], dict[str, object]]:
        """The tests of forward-mode AD, dispatch modes, grad mode and autocast's dtype.

        None is needed for switching on autocast or `jit.trace`: `layout_check` compares dispatch
        keys, which show those.
        """
        scope = {
            "forward_ad": self.module.autograd.forward_ad,
            "dispatch_modes": self.module._C._len_torch_dispatch_stack,
            "autocast": self._autocast,
            "autocast_dtype": self._autocast(),
            "tracks_gradients": self.module.is_grad_enabled,
        }
        tests = ["forward_ad._current_level < 0", "not dispatch_modes()"]
        if any(getattr(each, "requires_grad", False) for each in arguments):
            tests.append(f"tracks_gradients() is {self.tracks_gradients()}")
        return tests + ["autocast() is autocast_dtype"] * bool(self._autocast()), scope

    def settings_reader(self) -> Callable[[], Hashable]:
        core = self.module._C
        precision = core._get_fp32_precision_getter
        switches = (
            core._get_cudnn_enabled,
            core._get_cudnn_deterministic,
            core._get_cudnn_benchmark,
            core._get_blas_preferred_backend,
            core._get_deterministic_algorithms,
            core._get_cublas_allow_fp16_reduced_precision_reduction,
            core._get_cublas_allow_bf16_reduced_precision_reduction,
            core._get_cublas_allow_fp16_accumulation,
        )
        # cuDNN's plans belong to a thread, and their kernels may be unloaded when that ends.
        return lambda: (
            _THREAD.token,
            precision("cuda", "matmul"),
            precision("cuda", "conv"),
            *[read() for read in switches],
        )

    def observer_reader(self) -> Callable[[], bool]:
        count: Callable[[], bool] = self.module._C._len_torch_dispatch_stack
        return count

    def why_no_pools(self) -> str | None:
        backend = self.module.cuda.get_allocator_backend()
        return None if backend == "native" else f"PyTorch's allocator is {backend}"

    def tracks_gradients(self) -> bool:
        return bool(self.module.is_grad_enabled())

    def is_deterministic(self) -> bool:
        return bool(self.module.are_deterministic_algorithms_enabled())

    def autocast_dtype(self) -> DataType | None:
        return DataType.named(self._autocast())

    def _autocast(self) -> object:
        torch, kind = self.module, "cpu" if self.gpu is None else "cuda"
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None

    def layout_check(
        self, arrays: Sequence[Array], vary: Sequence[bool]
    ) -> Callable[..., bool] | None:
        def expected(numbers: Callable[[Array], Sequence[int]]) -> list[list[int | None]]:
            pairs = zip(map(numbers, arrays), vary, strict=True)
            return [[None if varies else n for n in each] for each, varies in pairs]

        tensor = self.module.Tensor
        try:  # what torch.compile guards its graphs with, which a later PyTorch may drop
            guards = self.module._C._dynamo.guards.TensorGuards(
                *arrays,
                dynamic_dims_sizes=expected(tensor.size),
                dynamic_dims_strides=expected(tensor.stride),
            )
        except (AttributeError, TypeError):
            return None
        check: Callable[..., bool] = guards.check
        return check

    @property
    def device(self) -> object:
        return self.module.device("cpu" if self.gpu is None else f"cuda:{self.gpu}")

    def address_reader(self) -> Callable[[Array], int]:
        read: Callable[[Array], int] = self.module.Tensor.data_ptr
        return read

    def stream_reader(self) -> Callable[[], int]:
        if self.gpu is None:
            return lambda: 0
        # What Triton and Inductor use. The public call builds an object, at ten times the cost.
        return functools.partial(self.module._C._cuda_getCurrentRawStream, self.gpu)

    def allocator(self, spec: ArraySpec) -> Callable[[], Array]:
        shape, strides = tuple(map(int, spec.shape)), tuple(map(int, spec.strides))
        return functools.partial(
            self._allocate(), shape, strides, getattr(self.module, spec.dtype.value)
        )

    def sized_allocator(self, dtype: DataType) -> Callable[[Shape, Shape], Array]:
        allocate, own = self._allocate(), getattr(self.module, dtype.value)
        return lambda shape, strides: allocate(shape, strides, own)

    def _allocate(self) -> Callable[..., Array]:
        """A function from a shape, strides and a dtype to a new tensor on this device."""
        torch, gpu, device = self.module, self.gpu, self.device

        def anywhere(shape: Shape, strides: Shape, dtype: object) -> Array:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

        if gpu is None:
            return anywhere
        # What Inductor uses, at half the cost. It allocates on whichever GPU is current.
        here: Callable[..., Array] = torch._C._dynamo.guards._empty_strided_cuda
        if torch.cuda.device_count() == 1:
            return here
        current = torch._C._cuda_getDevice
        return lambda *layout: here(*layout) if current() == gpu else anywhere(*layout)

    def viewer(self) -> Callable[..., Array]:
        # What Inductor uses. Autograd does not see its result as a view.
        view: Callable[..., Array] = self.module._C._dynamo.guards._reinterpret_tensor
        return view

    def copy(self, array: Array) -> Array:
        first = array.data_ptr() % MAX_ALIGNMENT // array.itemsize
        memory = array.new_empty(first + span_of(array.shape, array.stride())[1])
        return copy_into(memory.as_strided(array.shape, array.stride(), first), array.detach())

    def extern(self, op: Operation) -> Callable[..., Sequence[Array]]:
        assert isinstance(op.kind, PortableExtern)
        compute, torch = op.kind.in_pytorch, self.module

        def run(shape: Shape, *operands: Array) -> Sequence[Array]:
            results = compute(torch, op, shape, *(each.detach() for each in operands))
            return [each.contiguous() for each in (results if op.outputs[1:] else [results])]

        return run

    def convolver(self, op: Operation) -> Callable[[Array, Array], Array]:
        torch, slides = self.module, slides_of(op.amounts)
        # PyTorch has no channels-last format for one size, so such images get a height of 1.
        key = (slice(None), slice(None), None) if len(slides) == 1 else ()
        settings = [*zip(*map(astuple, [Slide()] * bool(key) + [*slides]), strict=True)]
        form = torch.channels_last_3d if len(slides) == 3 else torch.channels_last
        form = form if has_channels_last(as_tensor(op.output)) else torch.contiguous_format

        def run(*operands: Array) -> Array:
            images, filters = (
                each.detach()[key].contiguous(memory_format=form) for each in operands
            )
            result = torch.convolution(images, filters, None, *settings, False, [0], 1)
            result = result.contiguous(memory_format=form)
            return result.squeeze(2) if key else result

        return run

    def _attended(
        self, query: Array, key: Array, value: Array, is_causal: bool, scale: float, backend: str
    ) -> Array:
        from torch.nn.attention import SDPBackend, sdpa_kernel

        torch, operands = self.module, (each.detach() for each in (query, key, value))
        chosen = sdpa_kernel(getattr(SDPBackend, f"{backend.upper()}_ATTENTION"))
        with chosen, torch.autocast(query.device.type, enabled=False):
            attend = torch.nn.functional.scaled_dot_product_attention
            return attend(*operands, is_causal=is_causal, scale=scale)

    def _asks_for_tf32(self) -> Tf32:
        if self.gpu is None:
            return Tf32.NOWHERE
        matmul, cudnn = self.module.backends.cuda.matmul, self.module.backends.cudnn
        # Reading the older setting is an error once the newer one, of PyTorch 2.9, has been used.
        if precision := getattr(matmul, "fp32_precision", None):
            are_asked = precision == "tf32", cudnn.conv.fp32_precision == "tf32"
        else:
            are_asked = matmul.allow_tf32, cudnn.allow_tf32
        return Tf32(are_asked[0] * Tf32.MATMULS.value | are_asked[1] * Tf32.CONVOLUTIONS.value)

    def strides(self, array: Array) -> tuple[int, ...]:
        return tuple(array.stride())

    def permute(self, array: Array, dims: Sequence[int]) -> Array:
        return array.permute(dims)

    def expand(self, array: Array, shape: Sequence[int]) -> Array:
        return array.expand(shape)

    def draw_seed(self, shape: Shape = ()) -> Array:
        # Drawn on the device, so that each replay of a CUDA graph gets a new one.
        return self.module.randint(2**63 - 1, shape, dtype=self.module.int64, device=self.device)

    def claim_for_writing(self, array: Array) -> None:
        if not array.is_inference():
            self.module.autograd.graph.increment_version(array)  # autograd may have saved it

    @staticmethod
    def report_zero_divisor() -> None:
        raise ZeroDivisorError("ZeroDivisionError: an integer tensor is divided by zero")

    def download(self, array: Array) -> Values:
        dtype = as_dtype(array.dtype)
        widened = self.cast(array.detach().cpu(), dtype.widened)
        return np.asarray(widened.numpy().astype(dtype.numpy))

    def upload(self, values: Values) -> Array:
        torch, word = self.module, f"i{min(values.itemsize, 8)}"
        raw = torch.from_numpy(np.ascontiguousarray(values).reshape(-1).view(word))
        return raw.to(self.device).view(getattr(torch, values.dtype.name)).reshape(values.shape)

    def cast(self, array: Array, dtype: DataType) -> Array:
        return array.to(getattr(self.module, dtype.value))

    def strided(self, flat: Array, spec: ArraySpec, offset: int) -> Array:
        return flat.as_strided(spec.shape, spec.strides, offset)

    def filled(self, number: Number, dtype: DataType) -> Array:
        return self.allocator(ArraySpec(dtype, (), ()))().fill_(number)

    def synchronize(self) -> None:
        if self.gpu is not None:
            self.module.cuda.synchronize(self.gpu)

    def matmul(self, a: Array, b: Array, bias: Array | None, out: Array) -> None:
        torch = self.module
        # No fusion records gradients. With `out=`, autocast leaves the dtype alone.
        if torch.is_grad_enabled():
            a, b = a.detach() if a.requires_grad else a, b.detach() if b.requires_grad else b
            bias = bias.detach() if bias is not None and bias.requires_grad else bias
        if bias is not None and a.ndim == 2:
            torch.addmm(bias, a, b, out=out)
        elif bias is not None:
            rows = math.prod(out.shape[:-1])
            torch.addmm(bias, a.reshape(rows, len(b)), b, out=out.view(rows, len(bias)))
        elif out.dtype != a.dtype and self.gpu is None:
            torch.matmul(a.float(), b.float(), out=out)
        elif out.dtype != a.dtype:
            count = math.prod(out.shape[:-2])
            a, b, out = (each.reshape(count, *each.shape[-2:]) for each in (a, b, out))
            torch.bmm(a, b, out.dtype, out=out)
        elif a.ndim == b.ndim == 2:
            torch.mm(a, b, out=out)
        elif a.ndim == 1 and b.ndim == 2:  # for this, `matmul` would resize `out`
            torch.mv(b.T, a, out=out)
        else:
            torch.matmul(a, b, out=out)
