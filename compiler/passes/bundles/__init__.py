"""Divides a fusion that does the same to each of many tensors, as an optimizer's step does.

waves.py cuts it into parts, and the parts of one wave are independent. members.py finds those that
can share a plan. Then launch/together.py makes one launch of a wave's equal launches.
"""

from compiler.passes.bundles.members import Bundle, Member, bundles_of
from compiler.passes.bundles.waves import MANY, Part, find_waves

__all__ = ["MANY", "Bundle", "Member", "Part", "bundles_of", "find_waves"]
