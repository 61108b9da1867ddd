"""fusetune's benchmark-and-autotune harness. Its public face is the `autotune` command."""

__all__: list[str] = []
