"""The ops that `fuse` and `FusionDefinition` share. Each frontend adds its own dtype rules.

Ops such as `var`, `welford`, `argmax`, `softmax`, `normal`, `embedding_fwd`, `topk` and `triu` are
composed here from simpler ones. That keeps the IR small, and no pass or scheduler has to know them.
"""
