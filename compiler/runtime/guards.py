"""Generates guards, which test that a call is like an earlier one faster than a signature can.

    same(a0) and ((p0 := address(a0)) > 2**40 or has_memory(a0)) and not p0 % 16 and ...

A guard may reject a call that is alike, which then finds its plan by its signature.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from compiler.ir.graph import MAX_ALIGNMENT
from compiler.runtime.arguments import SIGNATURES
from compiler.runtime.arrays.pytorch import PAST_ANY_OFFSET, has_memory
from compiler.runtime.patterns import Pattern
from compiler.runtime.straight_line import define

CallGuard = Callable[[Sequence[object]], bool]
_LONGEST_OR = 32  # operands, since Python's compiler recurses through a long expression


def never(arguments: Sequence[object]) -> bool:
    """The guard that rejects every call."""
    return False


def call_guard(arguments: Sequence[object], pattern: Pattern) -> CallGuard:
    """A fusion's guard, which tests the arrays, each number's type and each flag's value."""
    if not pattern.arrays:
        return never
    tests, scope = pattern.library.mode_tests(arguments)
    for place, argument in enumerate(arguments):
        if place not in pattern.arrays:
            scope[f"kind{place}"] = type(argument)
            tests.append(f"type(a{place}) is kind{place}")
            if (signature := SIGNATURES[type(argument)]) is not type:
                scope[f"signature{place}"], scope[f"known{place}"] = signature, signature(argument)
                tests.append(f"signature{place}(a{place}) == known{place}")
    return _guard(arguments, pattern, tests, scope)


def graph_guard(
    arguments: Sequence[object], places: Sequence[int], pattern: Pattern, follows_tf32: bool
) -> CallGuard:
    """A `torch.compile` graph's guard, which tests the arguments at `places`.

    With `follows_tf32` it tests those settings too, since Dynamo does not test cuDNN's.
    """
    tests, allowed = ["allowed() is tf32"] * follows_tf32, pattern.library.allows_tf32
    scope = {"allowed": allowed, "tf32": allowed()}
    absent = [place for place in places if arguments[place] is None]
    tests += (f"a{place} is None" for place in absent)
    is_whole = {*pattern.arrays, *pattern.numbers, *absent}.issuperset(places)
    return _guard(arguments, pattern, tests, scope) if is_whole else never


def _guard(
    arguments: Sequence[object],
    pattern: Pattern,
    other_tests: Sequence[str],
    scope: dict[str, object],
) -> CallGuard:
    """Generates a guard that tests the arrays' layouts and alignment, and then `other_tests`.

    Those are Python expressions, in which the arguments are `a0`, `a1` and so on, and which may use
    the names in `scope`. The result is `never` if the library has no fast check of layouts.
    """
    # The library's check refuses an array that is given twice, as a forward pass may save one.
    firsts: dict[int, int] = {}
    twins = {place: firsts.setdefault(id(arguments[place]), place) for place in pattern.arrays}
    arrays, address = list(firsts.values()), pattern.library.address_reader()
    vary = [place in pattern.varying for place in arrays]
    same = pattern.library.layout_check([arguments[n] for n in arrays], vary)
    if same is None or not arguments or not all(has_memory(arguments[n]) for n in arrays):
        return never
    rests = {f"p{n}": address(arguments[n]) % MAX_ALIGNMENT for n in arrays}
    aligned = [each for each, rest in rests.items() if not rest]
    groups = (aligned[start : start + _LONGEST_OR] for start in range(0, len(aligned), _LONGEST_OR))
    tests = [
        f"same({', '.join(f'a{place}' for place in arrays)})",
        *(f"((p{n} := address(a{n})) > {PAST_ANY_OFFSET} or has_memory(a{n}))" for n in arrays),
        *(f"not ({' | '.join(group)}) % {MAX_ALIGNMENT}" for group in groups),
        *(f"{each} % {MAX_ALIGNMENT} == {rest}" for each, rest in rests.items() if rest),
        *(f"a{place} is a{first}" for place, first in twins.items() if place != first),
        *other_tests,
    ]
    if pattern.is_general:
        scope["fits"] = pattern.test(pattern.varying, but=pattern.taken)
        tests.append("fits(arguments)")
    lines = [
        f"if len(arguments) != {len(arguments)}: return False",
        f"{', '.join(f'a{place}' for place in range(len(arguments)))}, = arguments",
        f"return {' and '.join(tests)}",
    ]
    helpers = {"same": same, "address": address, "has_memory": has_memory}
    return define("arguments", lines, scope | helpers)
