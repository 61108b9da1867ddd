"""Decides whether a benchmark is slower than its baseline. docs/regressions.md has the reasons."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_benchmark.utils import RegressionCheck

from autotune.regression.saved import Clock, Entry

_STANDARD_ERRORS = 3
# What differs between processes and between machines, and so shows in no run's own takes.
_UNSEEN = {Clock.gpu: 0.01, Clock.host: 0.1, Clock.call: 0.2}
_UNSEEN_GPU_MICROSECONDS = 0.2
_KERNEL_BY_CARD = 0.05  # by how much one kernel's ratio can differ between cards
_CUBLAS_BY_CARD = 0.15  # by how much one shape can be faster on a card where no other kernel is


@dataclass(frozen=True)
class Verdict:
    now: Entry
    then: Entry
    checks: Sequence[RegressionCheck]  # those of `--benchmark-compare-fail`

    @property
    def has_same_reference(self) -> bool:
        """If not, a ratio would hide a slowdown that comes with more bytes or a larger matmul."""
        return self.now.details.reference == self.then.details.reference

    @property
    def expected(self) -> dict[str, float]:
        """The baseline's seconds, as they would be on a device in this state."""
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
            # Of a kernel that has changed, the change is a likelier cause than the card.
            noise += _KERNEL_BY_CARD * (now.card != then.card and now.segments == then.segments)
        return noise

    @property
    def is_suspect(self) -> bool:
        """Past a threshold, though it may be by chance."""
        return any(self._exceeded())

    @property
    def is_slower(self) -> bool:
        expected, now = self.expected, self.now.seconds
        chance = self.noise * expected["median"]
        return any(now[name] - expected[name] > chance for name in self._exceeded())

    def _exceeded(self) -> Iterator[str]:
        return (each.field for each in self.checks if each.fails(self.now.seconds, self.expected))

    def account(self) -> str:
        """What was measured, and what else has changed."""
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
