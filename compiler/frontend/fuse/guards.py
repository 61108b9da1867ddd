"""Writes the guard that tells whether every outside value that a function names is unchanged.

    ((found := v0["config"].rate) is v1 or is_same(found, v1)) and ...

Each chain is followed from its global or closure variable for as long as its steps are known, and
the guard compares the value at its end. If that is one of the user's functions, its chains are
followed too. Any other object may end up in a local variable, so it is guarded in each attribute
that the code reads of any local. A guard that fails without need costs one trace, and builds
nothing.
"""

from __future__ import annotations

import builtins
import enum
import functools
import importlib.util
import inspect
import keyword
import os
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from compiler.frontend.fuse import values
from compiler.frontend.fuse.bytecode import (
    Attribute,
    Chain,
    Invocation,
    Item,
    Root,
    Step,
    chains_in,
    strings_in,
)
from compiler.frontend.fuse.unguarded import Location, Unguarded, refusal
from compiler.runtime.arrays import CuPy, library_of
from compiler.runtime.straight_line import define

MAX_TESTS = 10_000

_NO_ARRAYS = "an array that is not among its arguments: pass every array as an argument"
# With one of these, code can read an attribute that its bytecode does not name.
_REFLECTIVE = {"getattr", "hasattr", "vars", "attrgetter", "asdict", "astuple", "__dict__"}
_ONLY_WRITING = ("append", "add", "extend")  # methods that tell nothing of their container
_OUTLINE = ("shape", "ndim", "dtype", "device", "size", "dim", "numel", "itemsize")  # of an array
_HELPERS = (values.is_same, values.has_items, values.outline, values.contents, values.fails)
# What PyTorch reads of a module that is called or iterated.
_OF_MODULES = ("forward", "_modules", "_forward_hooks", "_forward_pre_hooks")


@dataclass(frozen=True)
class Guard:
    """The test that a function's outside values are unchanged, and the lines that it misses."""

    holds: Callable[[], bool]
    unguarded: Unguarded


def guard_for(function: Callable[..., object], others: Iterable[object] = ()) -> Guard:
    """A guard that holds for as long as a function's outside values stay as they are.

    `others` are classes and functions that it may reach through its arguments.
    """
    writer = _GuardWriter(function, others)
    lines = [
        "try:",
        f"    return {' and '.join(writer.tests) or True}",
        "except Exception:",  # a name, an attribute or a key has gone
        "    return False",
    ]
    return Guard(define("", lines, writer.scope), writer.unguarded)


class _LocalChain(NamedTuple):
    """Steps from a value that the bytecode does not give. The first is an attribute."""

    steps: tuple[Step, ...]
    reads_contents: bool
    location: Location | None = None  # None if no line of the user's code spells it out


class _GuardWriter:
    """Walks all that a function can reach, and collects the guard's `tests` as Python text."""

    def __init__(self, function: Callable[..., object], others: Iterable[object]) -> None:
        self.tests: dict[str, None] = {}
        self.unguarded = Unguarded()
        self.scope: dict[str, object] = {each.__name__: each for each in _HELPERS}
        self._names: dict[int, str] = {}
        self._packages = {values.home_of(function)}  # read even if installed
        self._pending = deque[tuple[object, Location | None]]()  # with the line that names it
        self._entered: set[int] = set()
        self._objects: list[tuple[object, Location | None]] = []  # that may reach a local
        self._local_chains = dict.fromkeys(_LocalChain((Attribute(n),), True) for n in _OF_MODULES)
        self._strings: dict[str, None] = {}
        self._is_reflective = False
        self._location: Location | None = None

        for each in (function, *others):
            self._enter(each)
        followed: set[tuple[int, _LocalChain]] = set()
        while self._pending:
            while self._pending:
                value, self._location = self._pending.popleft()
                self._look_inside(value)
            for holder, location in self._objects:
                for chain in self._chains_for(holder):
                    if (id(holder), chain) not in followed:
                        followed.add((id(holder), chain))
                        self._location = chain.location or location
                        self._follow(holder, chain.steps, chain.reads_contents)

    def _name(self, value: object) -> str:
        """The variable by which the guard's text refers to a value."""
        name = self._names.setdefault(id(value), f"v{len(self._names)}")
        self.scope[name] = value
        return name

    def _test(self, test: str) -> None:
        self.tests[test] = None
        if len(self.tests) > MAX_TESTS:
            what = f"over {MAX_TESTS:,} outside values: pass those that it needs as arguments"
            raise refusal(what, self._location)

    def _refuse(self, what: str, name: str = "") -> None:
        """Marks the current line as an error if a trace reaches it. With no line, it raises."""
        if self._location is None:
            raise refusal(what, None)
        lines = self.unguarded.draws if values.is_pytorchs_draw(name) else self.unguarded.reads
        lines[self._location] = what

    def _enter(self, value: object) -> None:
        """Guard what is inside a value too, unless that is done already."""
        has_inside = isinstance(value, enum.Enum) or not values.is_plain(value)
        if has_inside and id(value) not in self._entered:
            self._entered.add(id(value))
            self._name(value)  # which keeps it alive, so that its id is not reused
            self._pending.append((value, self._location))

    def _read_function(self, function: FunctionType) -> None:
        code = function.__code__
        field = values.field_of(function, "__code__")
        self._test(f"{self._name(field)}.value is {self._name(code)}")
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                field = values.field_of(function, name)
                self._follow(field, [Attribute("value")], reads_contents=True)
        self._strings |= dict.fromkeys(strings_in(code))
        for chain in chains_in(code):
            self._location = code.co_filename, chain.line
            attributes = [step.name for step in chain.steps if isinstance(step, Attribute)]
            self._is_reflective |= not _REFLECTIVE.isdisjoint([chain.name, *attributes])
            self._local_chains |= dict.fromkeys(_local_parts(chain, self._location))
            for name in filter(values.is_unrepeatable, attributes):
                self._refuse(
                    f".{name}(), which may give new values each time: pass them as arguments", name
                )
            if chain.argument and (chain.root, chain.name) == (Root.GLOBAL, "type"):
                self.unguarded.types.setdefault(self._location, set()).add(chain.argument)
            if chain.root is not Root.OTHER:
                self._follow_from_root(function, chain)

    def _follow_from_root(self, function: FunctionType, chain: Chain) -> None:
        holder: object
        if chain.root is Root.CLOSURE:
            holder = (function.__closure__ or ())[function.__code__.co_freevars.index(chain.name)]
            first: Step = Attribute("cell_contents")
        else:
            holder, name = function.__globals__, chain.name
            if chain.root is Root.IMPORT:
                package = function.__globals__.get("__package__")
                holder, name = sys.modules, importlib.util.resolve_name(name, package)
            if name not in holder:  # a builtin, or not there yet
                self._test(f"{self._name(name)} not in {self._name(holder)}")
                if what := values.why_unguardable(getattr(builtins, name, None)):
                    self._refuse(f"{what}: pass its value as an argument")
                return
            first = Item(name)
        self._follow(holder, (first, *chain.steps), chain.reads_contents)

    def _follow(self, value: Any, steps: Sequence[Step], reads_contents: bool) -> None:
        """Takes the steps from a value as far as is safe, and guards the value that they reach."""
        text = self._name(value)  # the guard's expression for it
        for step in steps:
            if values.is_array(value):
                reads_contents = not (isinstance(step, Attribute) and step.name in _OUTLINE)
                break
            if _is_fusetunes_code(value) or (
                isinstance(step, Invocation) and not values.is_query(value)
            ):
                break
            longer, take = self._step(text, step)
            try:
                value, text = take(value), longer
            except Exception:  # the function may catch that too, or never get there
                self._test(f"fails(lambda: {longer})")
                return
        if values.is_array(value) and reads_contents:
            self._refuse(_NO_ARRAYS)
        elif what := values.why_unguardable(value):
            self._refuse(f"{what}: pass its value as an argument", values.qualified_name(value))
        elif values.is_array(value):
            self._test(f"outline({text}) == {self._name(values.outline(value))}")
        else:
            name = self._name(value)
            self._test(f"((found := {text}) is {name} or is_same(found, {name}))")
            self._enter(value)

    def _step(self, text: str, step: Step) -> tuple[str, Callable[[Any], object]]:
        """The expression after a step, and the function that takes the step."""
        match step:
            case Attribute(name):
                is_safe = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
                longer = f"{text}.{name}" if is_safe else f"getattr({text}, {self._name(name)})"
                return longer, lambda value: getattr(value, name)
            case Item(key):
                return f"{text}[{self._name(key)}]", lambda value: value[key]
            case Invocation(arguments):
                return f"{text}(*{self._name(arguments)})", lambda value: value(*arguments)

    def _look_inside(self, value: Any) -> None:
        """Guards what a value contains: a function's chains, a container's items and so on."""
        name = self._name(value)
        if library_of(type(value)) is CuPy:
            self._refuse(_NO_ARRAYS)
        elif values.is_array(value):  # in a container, where the bytecode does not show its use
            self._test(f"contents({name}) == {self._name(values.contents(value))}")
        elif values.is_iterator(value):  # which cannot be compared, so each call is traced
            self._test("False")
        elif _is_fusetunes_code(value):
            if (fused := inspect.unwrap(value)) is not value:
                self._packages.add(values.home_of(fused))
                self._enter(fused)
        elif isinstance(value, FunctionType) and self._is_users_code(value):
            self._read_function(value)
        else:
            if values.is_container(value) and not isinstance(value, tuple):
                self._test(f"has_items({name}, {self._name(values.items_of(value))})")
            for part in self._parts(value):
                self._enter(part)
            if self._is_users_code(value) or not isinstance(
                value, ModuleType | type | FunctionType
            ):
                self._objects.append((value, self._location))

    def _parts(self, value: Any) -> Iterator[object]:
        """The objects that using a value may also use, though no bytecode names them."""
        if values.is_container(value):
            yield from values.items_of(value)
        if isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, BuiltinMethodType):
            yield None if value.__name__ in _ONLY_WRITING else value.__self__
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif value is os.getenv:
            yield os.environ
        elif isinstance(value, FunctionType | functools._lru_cache_wrapper):  # a decorator's
            yield getattr(value, "__wrapped__", None)
            yield getattr(value, "registry", None)  # of singledispatch
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, functools.cached_property):  # noqa: TID251
            yield value.func
        elif isinstance(value, type):
            for base in filter(self._is_users_code, value.__mro__):
                special = (each for name, each in vars(base).items() if name.startswith("__"))
                yield from (base, *(each for each in special if isinstance(each, FunctionType)))
        elif self._is_users_code(type(value)):
            yield type(value)

    def _chains_for(self, holder: object) -> Iterator[_LocalChain]:
        """The local chains that could start at an object."""
        chains = list(self._local_chains)
        if self._is_reflective and not values.is_container(holder):
            chains += (_LocalChain((Attribute(name),), True) for name in self._strings)
            if hasattr(holder, "__dict__"):
                self._test(f"len(vars({self._name(holder)})) == {len(vars(holder))}")
            is_config = isinstance(holder, SimpleNamespace | Namespace) or self._is_users_code(
                holder
            )
            data = values.data_attributes(holder, only_plain=not is_config)
            chains += (_LocalChain((Attribute(name),), False) for name in data)
        for chain in chains:
            first = chain.steps[0]
            assert isinstance(first, Attribute)
            read = functools.partial(getattr, holder, first.name)
            if not first.name.startswith("__") and not values.fails(read):
                yield chain

    def _is_users_code(self, value: object) -> bool:
        """Whether a value belongs to the user's code, and not to an installed library."""
        package = values.package_of(value)
        return package in self._packages or not values.is_installed(package)


def _is_fusetunes_code(value: object) -> bool:
    """Whether a value belongs to fusetune itself."""
    return values.package_of(value) == "compiler"


def _local_parts(chain: Chain, location: Location) -> Iterator[_LocalChain]:
    """The parts of a chain that start at an unknown value: at a local, or after a call."""
    is_unknown = chain.root is Root.OTHER
    for place, step in enumerate(chain.steps):
        if is_unknown and isinstance(step, Attribute):
            yield _LocalChain(chain.steps[place:], chain.reads_contents, location)
        is_unknown = isinstance(step, Invocation) or (is_unknown and isinstance(step, Item))
