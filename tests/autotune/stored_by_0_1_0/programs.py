"""The script that release 0.1.0 tuned, to write the rest of this folder.

    FUSETUNE_HOME=home autotune run programs.py --trials 3
    FUSETUNE_HOME=home autotune learn
    FUSETUNE_HOME=home autotune export winners.json

The files in home/tuned/NVIDIA_H100_80GB_HBM3 are its last candidates for `ON_AN_H100`. The model
in home/learned is what it learned from the records of tests/autotune/made_up.py.
"""

import numpy as np
from ml_dtypes import bfloat16

from compiler import fuse, ops


def ones(*shape, dtype=bfloat16):
    return np.ones(shape, dtype)


def bias_gelu(x, bias):
    return ops.gelu(x + bias)


def layer_norm(x, weight):
    """It repeats its mean and its deviations, as people write it."""
    size = x.shape[-1]
    squares = (x - ops.sum(x, -1, True) / size) * (x - ops.sum(x, -1, True) / size)
    scale = ops.rsqrt(ops.sum(squares, -1, True) / size + 1e-5)
    return (x - ops.sum(x, -1, True) / size) * scale * weight


def joined_gates(x, y):
    return ops.cat([x * ops.sigmoid(y), y * ops.sigmoid(x)], 1)


def linear_gelu(x, weight, bias):
    return ops.gelu(ops.linear(x, weight, bias))


def int8_linear(x, weight, scales):
    return ops.linear(x, weight.to(x.dtype) * scales[:, None])


def attend(scores, values):
    return ops.softmax(scores, -1) @ values


CALLS = [
    *((bias_gelu, ones(rows, 64), ones(64)) for rows in (3, 8, 20, 50, 130, 300)),
    (layer_norm, ones(24, 96), ones(96)),
    (lambda x, y: x + y.T, ones(48, 80), ones(80, 48)),
    (lambda x: ops.var_mean(x, [0]), ones(200, 24, dtype=np.float32)),
    (joined_gates, ones(512, 256), ones(512, 256)),
    (linear_gelu, ones(20, 64), ones(40, 64), ones(40)),
    (int8_linear, ones(4, 128), ones(48, 128, dtype=np.int8), ones(48)),
    (attend, ones(16, 48), ones(48, 32)),
    (lambda a, b: a @ b, ones(12, 20, dtype=np.int32), ones(20, 9, dtype=np.int32)),
]
ON_AN_H100 = [
    (linear_gelu, ones(2048, 768), ones(3072, 768), ones(3072)),
    (lambda a, b: a @ b, ones(280, 11256), ones(11256, 480)),
    (layer_norm, ones(4096, 1024), ones(1024)),
]

if __name__ == "__main__":
    for function, *arguments in CALLS:
        fuse(function)(*arguments)
