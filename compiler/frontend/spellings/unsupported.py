"""The error for a library's call that a fused function cannot make."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from compiler.errors import ProgramError

_SIZED_BY_VALUES = "its result's size would depend on values: use where, which keeps the shape"
_ADVICE = {
    **dict.fromkeys(
        ("nonzero", "argwhere", "flatnonzero", "masked_select", "extract", "compress"),
        _SIZED_BY_VALUES,
    ),
    **dict.fromkeys(
        ("unique", "unique_consecutive"), "its result's size would depend on values: use sort"
    ),
    **dict.fromkeys(("bincount", "histogram"), "add ones to zeros by index_add or add.at"),
    **dict.fromkeys(
        ("searchsorted", "bucketize", "digitize", "interp"), "compare with the edges, and sum"
    ),
    **dict.fromkeys(
        ("median", "quantile", "percentile", "kthvalue", "partition"), "use sort or topk"
    ),
    **dict.fromkeys(("convolve", "correlate"), "use ops.conv1d, or add shifted slices"),
    **dict.fromkeys(
        ("as_strided", "stride", "strides", "storage_offset", "data_ptr", "flags"),
        "it depends on where elements lie in memory: use slices, or unfold",
    ),
    **dict.fromkeys(
        ("backward", "grad", "register_hook", "requires_grad_", "retain_grad"),
        "do that outside the function",
    ),
    **dict.fromkeys(("cpu", "get", "numpy"), "do that outside the function"),
}


def unsupported(name: str, supported: Iterable[str], reason: str | None = None) -> ProgramError:
    """The error for a dotted `name`, given the last parts of the names that are supported."""
    last = name.rpartition(".")[2]
    advice = _ADVICE.get(last)
    if advice is None and reason is None:
        names = sorted(set(supported) - {last})
        within = [each for each in names if len(each) > 2 and last.endswith(each)]  # as in nanstd
        nearest = difflib.get_close_matches(last, names, n=1, cutoff=0.75) or within
        advice = f"the nearest that it can is {nearest[0]}" if nearest else None
    causes = "; ".join(filter(None, (reason, advice or "call it outside the function")))
    return ProgramError(f"a fused function cannot use {name}: {causes}")
