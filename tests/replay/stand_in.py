"""A recorder for PyTorch's tensors on the CPU, which is as unforgiving as a CUDA graph.

Nothing runs while it records. A graph knows only addresses, and so keeps none of the caller's
tensors alive. Running one graph spoils the memory of all the others, as a shared pool would.
"""

import ctypes
from collections import defaultdict
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from compiler.ir.dtypes import DataType
from compiler.launch.program import Launch
from compiler.runtime.arrays import PyTorch
from compiler.runtime.replay.recorder import RefusalError

aten = torch.ops.aten


def by_address(tensor):
    """A tensor on the same memory, which does not own it."""
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    alias = torch.empty(0, dtype=tensor.dtype)
    return alias.set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


def without_data(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class HostTape(TorchDispatchMode):
    def __init__(self, recorder):
        super().__init__()
        self.recorder, self.memory, self.work = recorder, [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        if op is aten._local_scalar_dense.default:
            raise RuntimeError("it waits for the device")
        if op in (aten.empty_strided.default, aten.empty.memory_format):
            return self.kept(op(*args, **kwargs))
        shapes = op(*tree_map_only(torch.Tensor, without_data, args), **self.on_meta(kwargs))
        if op._schema.is_mutable:
            results, targets = kwargs.get("out", args[0]), []
        else:
            results = tree_map_only(torch.Tensor, self.like, shapes)
            targets = tree_leaves(tree_map_only(torch.Tensor, by_address, results))
        args, kwargs = tree_map_only(torch.Tensor, by_address, (args, kwargs))

        def run():
            for target, value in zip(targets, tree_leaves(op(*args, **kwargs)), strict=False):
                if isinstance(target, torch.Tensor) and value is not None:
                    target.copy_(value)

        self.work.append(run)
        return results

    def on_meta(self, kwargs):
        moved = tree_map_only(torch.Tensor, without_data, kwargs)
        return moved | ({"device": "meta"} if "device" in moved else {})

    def like(self, tensor):
        return self.kept(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype))

    def kept(self, tensor):
        self.memory.append(tensor.untyped_storage())
        return tensor

    def add(self, step, call):
        if isinstance(step, Launch):
            return self.work.append(call)  # which holds only numbers
        try:
            return call()
        except RuntimeError as error:
            raise RefusalError(f"capturing it failed: {error}", step) from None

    def finish(self):
        memory, work, pool = self.memory, self.work, self.recorder.pool
        pool.append(memory)

        def launch():
            for storage in (each for other in pool if other is not memory for each in other):
                ctypes.memset(storage.data_ptr(), 0xFF, storage.nbytes())
            with _disable_current_modes(), torch.no_grad():
                for run in work:
                    run()

        return launch


class HostRecorder:
    def __init__(self, library, stream):
        self.pool = []  # each graph's memory

    @staticmethod
    def why_unavailable(library):
        return None if isinstance(library, PyTorch) else "it has no stand-in"

    @staticmethod
    def watch_reader(library):
        return library.observer_reader()

    @contextmanager
    def recording(self, steps):
        with HostTape(self) as tape:
            yield tape

    def held_bytes(self):
        return max((sum(each.nbytes() for each in memory) for memory in self.pool), default=0)

    def copier(self, counts):
        def copy(sources, targets):
            for source, target, count in zip(sources, targets, counts, strict=True):
                ctypes.memmove(target, source, count)

        return copy


def caching_allocator():
    """A `PyTorch._allocate` that hands out the same few addresses, as a GPU's allocator does."""
    blocks = defaultdict(list)

    def allocate(shape, strides, dtype):
        new = torch.empty_strided(shape, strides, dtype=dtype)
        if torch._C._len_torch_dispatch_stack():  # a tape keeps what is allocated for it
            return new
        alike = blocks[new.untyped_storage().nbytes()]
        free = (each for each in alike if torch._C._storage_Use_Count(each._cdata) == 1)
        if (block := next(free, None)) is None:
            alike.append(block := new.untyped_storage())
        return new.set_(block.fill_(0xFF), 0, shape, strides)

    return lambda library: allocate


def draw_seed(library, shape=()):
    """A `PyTorch.draw_seed` in that allocator's memory, since `malloc` need repeat no address."""
    seed = library.sized_allocator(DataType.Int)(shape, (1,) * len(shape))
    return seed.random_(2**63 - 1)
