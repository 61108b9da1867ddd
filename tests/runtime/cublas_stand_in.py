"""Runs a `CublasMatmul` on the CPU, from nothing but its extents and addresses."""

import ctypes

import numpy as np

from compiler.launch.cublas import ALIGNMENT


def load_matmul(matmul, library):
    form = matmul.form

    def launch(extents, stream, *addresses):
        batch, m, n, k, a_stride, b_stride, a_batch, b_batch = extents
        steps = (each * form.dtype.itemsize for each in extents[4:])
        assert not any(each % ALIGNMENT for each in (*addresses, *steps))
        a_steps = (1, a_stride) if form.is_a_by_columns else (a_stride, 1)
        b_steps = (1, b_stride) if form.is_b_by_columns else (b_stride, 1)
        a = _at(addresses[0], form.dtype, (batch, m, k), (a_batch, *a_steps))
        b = _at(addresses[1], form.dtype, (batch, k, n), (b_batch, *b_steps))
        sums = a.astype(np.float32) @ b.astype(np.float32)
        if form.has_bias:
            sums += _at(addresses[2], form.result_dtype, (n,), (1,))
        _at(addresses[-1], form.result_dtype, (batch, m, n), (m * n, n, 1))[...] = sums

    return launch


def _at(address, dtype, shape, strides):
    first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), np.uint8)
    words = first.view(f"u{dtype.itemsize}")
    steps = [each * dtype.itemsize for each in strides]
    return np.lib.stride_tricks.as_strided(words, shape, steps).view(dtype.numpy)
