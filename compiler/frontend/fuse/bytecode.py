"""Reads from a function's bytecode the chains that it names, such as `config.rates["slow"]`."""

from __future__ import annotations

import dis
import enum
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_IDLE = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL")


class Root(enum.Enum):
    """Where a chain starts."""

    GLOBAL = enum.auto()
    CLOSURE = enum.auto()
    IMPORT = enum.auto()  # a module that the function imports itself
    OTHER = enum.auto()  # a local variable or a computed value, which the bytecode does not give


@dataclass(frozen=True)
class Attribute:
    name: str


@dataclass(frozen=True)
class Item:
    key: object


@dataclass(frozen=True)
class Invocation:
    """A call whose arguments are constants."""

    arguments: tuple[object, ...]


Step = Attribute | Item | Invocation


@dataclass(frozen=True)
class Chain:
    """A starting value, and the attributes, items and calls that the code then takes from it."""

    root: Root
    name: str  # of the variable or the module
    steps: tuple[Step, ...]
    reads_contents: bool  # false if only its length, its type or its identity is asked for
    argument: str | None  # the variable that it is called on, as `x` is in `type(x)`
    line: int


@functools.lru_cache(maxsize=1024)
def chains_in(code: CodeType) -> tuple[Chain, ...]:
    """The chains of a function, and of the lambdas and comprehensions inside it."""
    return tuple(_chains(code, frozenset(code.co_freevars)))


def strings_in(code: CodeType) -> Iterator[str]:
    """A function's string constants that could be names, as in `getattr(config, "rate")`."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from strings_in(constant)
        for each in constant if isinstance(constant, tuple) else [constant]:
            if isinstance(each, str) and each.isidentifier():
                yield each


def _chains(code: CodeType, closure: frozenset[str]) -> Iterator[Chain]:
    for block in _basic_blocks(code):
        place = 0
        while place < len(block):
            first, root, name = block[place], Root.OTHER, ""
            if first.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                root, name = Root.GLOBAL, first.argval
            elif first.opname.endswith("DEREF") and "LOAD" in first.opname:
                root, name = (Root.CLOSURE if first.argval in closure else root), first.argval
            elif first.opname == "IMPORT_NAME":
                level, names = block[place - 2].argval, block[place - 1].argval
                module = first.argval if names else first.argval.partition(".")[0]
                root, name = Root.IMPORT, "." * level + module
            elif first.opname not in _ATTRIBUTES:
                place += 1
                continue
            steps, end = _steps(block, place + (first.opname not in _ATTRIBUTES))
            reads_contents = not _is_only_inspected(block[place - 1 : place], block[end:])
            line = (first.positions.lineno if first.positions else None) or code.co_firstlineno
            yield Chain(root, name, steps, reads_contents, _argument(block[end:]), line)
            place = end
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _chains(inner, closure.intersection(inner.co_freevars))


def _basic_blocks(code: CodeType) -> list[list[dis.Instruction]]:
    """A function's instructions, split at each jump target.

    A chain must end where jumps meet, as in `(a if flag else b).rate`.
    """
    blocks: list[list[dis.Instruction]] = [[]]
    for instruction in dis.get_instructions(code):
        if instruction.is_jump_target:
            blocks.append([])
        if instruction.opname not in _IDLE:
            blocks[-1].append(instruction)
    return blocks


def _steps(block: Sequence[dis.Instruction], place: int) -> tuple[tuple[Step, ...], int]:
    """The steps from this place on, and the place after them."""
    steps: list[Step] = []
    while True:
        end = place
        while end < len(block) and block[end].opname in _CONSTANTS:
            end += 1
        if end == len(block):
            break
        constants, last = tuple(each.argval for each in block[place:end]), block[end]
        if last.opname in _ATTRIBUTES and not constants:
            steps.append(Attribute(last.argval))
        elif (last.opname == "BINARY_SUBSCR" or last.argrepr == "[]") and len(constants) == 1:
            steps.append(Item(*constants))
        elif last.opname == "CALL" and last.arg == len(constants):
            steps.append(Invocation(constants))
        else:
            break
        place = end + 1
    return tuple(steps), place


def _is_only_inspected(before: Sequence[dis.Instruction], after: Sequence[dis.Instruction]) -> bool:
    """Whether a chain stands in `len(chain)`, `isinstance(chain, ...)` or `chain is None`."""
    if any(e.opname == "LOAD_GLOBAL" and e.argval in ("len", "isinstance") for e in before):
        return True
    following = next((each.opname for each in after if each.opname not in _CONSTANTS), "")
    return following == "IS_OP" or following.endswith("_NONE")


def _argument(after: Sequence[dis.Instruction]) -> str | None:
    """The variable that a chain is called on, if the instructions after it make such a call."""
    is_called = len(after) > 1 and after[1].opname == "CALL" and after[1].arg == 1
    is_variable = is_called and after[0].opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
    return after[0].argval if is_variable else None
