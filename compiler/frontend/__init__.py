"""The frontends: `FusionDefinition` with nvFuser's rules, and `fuse` with PyTorch's."""
