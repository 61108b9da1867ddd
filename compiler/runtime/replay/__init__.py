"""Replays a program that is bound by the CPU as CUDA graphs, with eager's semantics.

| module | decides or does |
| --- | --- |
| `program` | whether a call is worth replaying, and which steps stay outside the graphs |
| `stretch` | when one stretch of steps is recorded, and which of its arrays are copied |
| `recording` | records a stretch, and runs the recording on other arrays |
| `store` | keeps the recordings, within bounds |
| `recorder` | what a device must provide |
| `cuda_graphs`, `pools`, `copies`, `waits` | that, for a GPU |
"""

from __future__ import annotations

from compiler.runtime.replay.program import SETTING, Replay, ReplaySummary

__all__ = ["SETTING", "Replay", "ReplaySummary"]
