"""Decides whether a benchmark is slower than its baseline. docs/regressions.md has the reasons."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_benchmark.utils import RegressionCheck

from autotune.regression.saved import Clock, Entry

_STANDARD_ERRORS = 3
# The noise between processes and between machines, as a fraction. No run sees it in its own takes.
_UNSEEN = {Clock.gpu: 0.01, Clock.host: 0.1, Clock.call: 0.2}
_UNSEEN_GPU_MICROSECONDS = 0.2
_KERNEL_BY_CARD = 0.05  # by how much one kernel's ratio can differ between cards
_CUBLAS_BY_CARD = 0.15  # by how much cuBLAS alone can be faster on another card, at one shape


@dataclass(frozen=True)
class Verdict:
    """The comparison of one benchmark's entry with the same entry in its baseline."""

    now: Entry
    then: Entry
    checks: Sequence[RegressionCheck]  # those of `--benchmark-compare-fail`

    @property
    def has_same_reference(self) -> bool:
        """Whether both entries were timed beside the same reference work.

        If not, plain times are compared, since a ratio would hide a slowdown that comes with more
        bytes or a larger matmul.
        """
        return self.now.details.reference == self.then.details.reference

    @property
    def expected(self) -> dict[str, float]:
        """The baseline's statistics in seconds, scaled by how the reference's time has changed."""
        now, then = self.now.details, self.then.details
        scale = now.reference_us / then.reference_us if self.has_same_reference else 1
        if scale < 1 and now.limit == "cuBLAS":
            scale = min(scale * (1 + _CUBLAS_BY_CARD), 1)
        return {name: seconds * scale for name, seconds in self.then.seconds.items()}

    @property
    def change(self) -> float:
        return self.now.seconds["median"] / self.expected["median"] - 1

    @property
    def noise(self) -> float:
        """The largest `change` that is put down to chance."""
        now, then = self.now.details, self.then.details
        noise = _UNSEEN[now.clock] + _STANDARD_ERRORS * math.hypot(now.spread, then.spread)
        if now.clock is Clock.gpu:
            noise += _UNSEEN_GPU_MICROSECONDS / self.then.microseconds
            # Only an unchanged kernel gets this allowance. Otherwise the change is the likelier
            # cause.
            noise += _KERNEL_BY_CARD * (now.card != then.card and now.segments == then.segments)
        return noise

    @property
    def is_suspect(self) -> bool:
        """Whether it is past one of the user's thresholds, though perhaps by chance."""
        return any(self._exceeded())

    @property
    def is_slower(self) -> bool:
        """Whether it is past a threshold, and slower by more than the noise."""
        expected, now = self.expected, self.now.seconds
        chance = self.noise * expected["median"]
        return any(now[name] - expected[name] > chance for name in self._exceeded())

    def _exceeded(self) -> Iterator[str]:
        return (each.field for each in self.checks if each.fails(self.now.seconds, self.expected))

    def account(self) -> str:
        """The text of a failure: what was measured, and what else has changed."""
        now, then, expected = self.now.details, self.then.details, self.expected
        lines = [
            f"its {name} is {self.now.seconds[name] * 1e6:,.2f} µs, "
            f"where {expected[name] * 1e6:,.2f} µs was expected"
            for name in dict.fromkeys(self._exceeded())
        ]
        lines.append(f"the median changed by {self.change:+.1%}, and the noise is {self.noise:.1%}")
        if self.has_same_reference:
            times = f"{now.reference_us:,.2f} µs now, and {then.reference_us:,.2f} µs then"
            lines.append(f"the reference, {now.reference}, took {times}")
        else:
            change = f"was {then.reference}, and is {now.reference}"
            lines.append(f"plain times are compared, because the reference {change}")
        if now.card != then.card:
            lines.append(f"the baseline is another card's, which can explain {_KERNEL_BY_CARD:.0%}")
        if now.software != then.software:
            lines.append(f"the software was {then.software}, and is {now.software}")
        if now.segments != then.segments:
            lines.append(f"it ran as {json.dumps(then.segments)}")
            lines.append(f"it runs as {json.dumps(now.segments)}")
        return "\n".join(lines)
