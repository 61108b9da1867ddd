"""Gives each scatter a form that suits its sizes, and that has the same bits on every run.

| the scatter | becomes | in |
| --- | --- | --- |
| has few values a row, or is small | a comparison of each position with each place | `folds.py` |
| stores single elements, along a short axis | a table for each row in shared memory | `folds.py` |
| stores single integers | atomic updates | |
| joins any other values | a sort of the positions, and a fold of each one's run | `runs.py` |
| replaces values | a gather at each place's last entry, found as a maximum | `lowering.py` |
| updates a few places of an input | a store to just those | `in_place.py` |
"""

from compiler.passes.scatters.in_place import lower_update, scatters_in_place
from compiler.passes.scatters.lowering import lower_scatter

__all__ = ["lower_scatter", "lower_update", "scatters_in_place"]
