"""What `torch.compile(backend="fusetune")` loads."""

from fusetune import require_ours

require_ours("compiler")

from compiler.frontend.torch_backend import backend  # noqa: E402

__all__ = ["backend"]
