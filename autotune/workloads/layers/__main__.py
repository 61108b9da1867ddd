"""Runs one step of a subject with the backend, which is how other commands find its fusions.

python -m autotune.workloads.layers NAME DEVICE
"""

import sys

import torch

from autotune.workloads.layers import make
from compiler.frontend.torch_backend import backend

name, device = sys.argv[1:]
subject = make(name, device, is_small=device == "cpu")
subject.step(torch.compile(subject.module, backend=backend), subject.input)
