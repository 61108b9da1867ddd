"""The ops that `fuse` and `FusionDefinition` share, each of which adds its own dtype rules."""
