"""Tells whether a call is like an earlier one, faster than by working out its signature.

    same(a0, a1) and not (address(a0) | address(a1)) % 16 and type(a2) is kind2

It may say no to a call that is alike, which then finds its plan by its signature.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from compiler.ir.graph import MAX_ALIGNMENT
from compiler.passes.concretize import ArraySpec
from compiler.runtime.arguments import SIGNATURES, Call
from compiler.runtime.straight_line import define

Recognizer = Callable[[Sequence[object]], bool]


def never(arguments: Sequence[object]) -> bool:
    return False


def recognizer(arguments: Sequence[object], call: Call) -> Recognizer:
    specs = {n: each for n, each in enumerate(call.arguments) if isinstance(each, ArraySpec)}
    same = call.library.layout_check([arguments[place] for place in specs]) if specs else None
    if same is None or any(spec.alignment < MAX_ALIGNMENT for spec in specs.values()):
        return never
    scope: dict[str, object] = {"same": same, "address": call.library.address_reader()}
    tests = [f"same({', '.join(f'a{place}' for place in specs)})"]
    tests.append(f"not ({' | '.join(f'address(a{place})' for place in specs)}) % {MAX_ALIGNMENT}")
    for place, argument in enumerate(arguments):
        if place not in specs:
            scope[f"kind{place}"] = type(argument)
            tests.append(f"type(a{place}) is kind{place}")
            if SIGNATURES[type(argument)] is repr:
                scope[f"text{place}"] = repr(argument)
                tests.append(f"repr(a{place}) == text{place}")
    lines = [
        f"if len(arguments) != {len(arguments)}: return False",
        f"{', '.join(f'a{place}' for place in range(len(arguments)))}, = arguments",
        f"return {' and '.join(tests)}",
    ]
    return define("arguments", lines, scope)
