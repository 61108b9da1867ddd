"""One rank's program for `test_training.py`: trains the named examples, compiled and eagerly.

It writes how each went to `<rank>.json`. All share one process group, which the first one starts.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from compiler import counters
from compiler.frontend.torch_backend import summary
from tests.manual import blocks

_init_process_group = dist.init_process_group


def _init_once(*arguments, **options):
    if not dist.is_initialized():
        _init_process_group(*arguments, **options)


def _trained(code):
    """An example's last loss, and all of this rank's weights as one vector."""
    exec(code, names := {"__name__": "__main__"})
    weights = (each.detach() for each in names["model"].parameters())
    own = [each.to_local() if isinstance(each, DTensor) else each for each in weights]
    return torch.as_tensor(names["loss"]).item(), torch.cat([each.flatten() for each in own])


def _outcome(code):
    torch.compiler.reset()
    before = counters().launches
    loss, weights = _trained(code)
    launches, compiled = counters().launches - before, summary()
    with torch.compiler.set_stance("force_eager"):
        eager_loss, eager_weights = _trained(code)
    return {
        "loss": loss,
        "eager_loss": eager_loss,
        "distance": ((weights - eager_weights).norm() / eager_weights.norm()).item(),
        "launches": launches,
        "eager_launches": counters().launches - before - launches,
        "roles": [graph.role for graph in compiled.graphs],
        "fused_share": compiled.fused_share,
    }


def main(names):
    examples = dict(zip(("trainer", "ddp", "fsdp2"), blocks("docs/training.md", "py"), strict=True))
    with mock.patch.multiple(dist, init_process_group=_init_once, destroy_process_group=list):
        outcomes = {name: _outcome(examples[name]) for name in names}
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps(outcomes))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
