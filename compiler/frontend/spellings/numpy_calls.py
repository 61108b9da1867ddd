"""Takes the calls of NumPy's and CuPy's ufuncs, functions and methods on stand-ins."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from compiler.errors import ProgramError
from compiler.frontend.ops.movement import spread
from compiler.frontend.spellings import modules
from compiler.frontend.spellings.numpy_math import MATH
from compiler.frontend.spellings.numpy_shapes import ASSIGNABLE, MAKING
from compiler.frontend.spellings.numpy_ufuncs import UFUNCS, Formula, applied, array, operand, typed
from compiler.frontend.spellings.unsupported import unsupported
from compiler.frontend.traced import Traced, indexing, ops, writes
from compiler.frontend.traced.stand_in import current_trace
from compiler.frontend.varying import Varying, as_number
from compiler.ir.dtypes import DataType
from compiler.ir.reference import Values
from compiler.nested import leaves, map_leaves
from compiler.runtime.arrays import Library, as_dtype, library_of

FUNCTIONS = MATH | MAKING
# Each ufunc's `reduce` and `accumulate`.
_FOLDS = {
    "add": ("sum", "cumsum"),
    "multiply": ("prod", "cumprod"),
    "maximum": ("max", "cummax"),
    "minimum": ("min", "cummin"),
    "logical_and": ("all", None),
    "logical_or": ("any", None),
}
# The methods that are not simply the function of the same name.
_METHODS: dict[str, Formula] = {
    "astype": lambda x, dtype, copy=True: MAKING["array"](x, dtype, copy=copy or None),
    "transpose": lambda x, *axes: MAKING["transpose"](
        x, None if axes in ((), (None,)) else spread(axes)
    ),
    "reshape": lambda x, *shape, order="C": MAKING["reshape"](x, spread(shape), order),
    "flatten": lambda x: ops.set(x.reshape(-1)),
    **dict.fromkeys(("conj", "conjugate"), lambda x: applied("conjugate", [x])),
    "fill": lambda x, value: indexing.assign(x, ..., value),
    "sort": lambda x, axis=-1, kind=None: writes.write(x, MATH["sort"](x, axis)),
    "item": lambda x, *index: x._value().item(*index),
    "tolist": lambda x: x._value().tolist(),
}
_PROPERTIES: dict[str, Formula] = {
    "size": MAKING["size"],
    "itemsize": lambda x: x.dtype.itemsize,
    "nbytes": lambda x: MAKING["size"](x) * x.dtype.itemsize,
    "real": lambda x: writes.as_possible_view(MATH["real"](x), x),
    "imag": lambda x: writes.as_possible_view(MATH["imag"](x), x),
}
# A ufunc that one of these operators has called follows the operator's dtype rules.
_OPERATORS = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "truediv",
    "//": "floor_divide",
    "%": "remainder",
    "**": "pow",
    "@": "matmul",
    "&": "bitwise_and",
    "|": "bitwise_or",
    "^": "bitwise_xor",
    "<<": "bitwise_left_shift",
    ">>": "bitwise_right_shift",
}
_COMPARISONS = {
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
}
_IDLE = {
    "order": ("C", "K", "A"),
    "casting": ("same_kind",),
    "subok": (True, False),
    "out": (None,),
}


class NumPyCalls:
    """The `Spellings` of NumPy, and of CuPy, which has the same."""

    def __init__(self, library: Library) -> None:
        self._library = library

    def active(self) -> AbstractContextManager[None]:
        names = (f"{self._library.name}{each}" for each in ("", ".linalg", ".lib.stride_tricks"))
        return modules.intercepting([*map(importlib.import_module, names)])

    def untraced(self) -> AbstractContextManager[None]:
        return nullcontext()

    def values_of(self, real: Any) -> Values:
        kind = library_of(type(real))
        assert kind is not None
        return kind.holding(real).download(real)

    def attribute(self, x: Traced, name: str) -> object:
        if name == "device":
            return (
                "cpu"
                if self._library.gpu is None
                else self._library.module.cuda.Device(self._library.gpu)
            )
        if name in _PROPERTIES:
            return _PROPERTIES[name](x)
        own = getattr(self._library.array_class, name)
        if not callable(own):
            raise unsupported(f"ndarray.{name}", _PROPERTIES)
        formula = _METHODS.get(name) or FUNCTIONS.get(name)
        return lambda *args, **kwargs: self._called(
            f"ndarray.{name}", formula, own, (x, *args), kwargs
        )

    def call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        ufunc, name = getattr(function, "__self__", function), _name_of(function)
        given = leaves([*args, *kwargs.values()], Traced | Varying)
        is_formula = any(isinstance(each, Traced) for each in given) or (given and name == "arange")
        if not (is_formula or name in ASSIGNABLE):
            return function(*map_leaves([*args], Varying, as_number), **kwargs)
        if isinstance(function, type) and DataType.named(function):
            return typed(Traced(ops._operand(*args)), as_dtype(function))
        if name == "get_array_module":
            return self._library.module
        if name in UFUNCS and (found := _as_an_operator(name, args)) is not None:
            return found
        is_method = ufunc is not function and hasattr(ufunc, "nin")
        formula = _of_ufunc(_name_of(ufunc) if is_method else name, name)
        formula = formula or (None if is_method else FUNCTIONS.get(name))
        module = getattr(function, "__module__", None) or self._library.name
        is_nested = "linalg" in module and vars(self._library.module).get(name) is not function
        owner = f"{_name_of(ufunc)}." if is_method else "linalg." * is_nested
        if is_nested and name not in ("norm", "matmul"):
            formula = None
        full_name = f"{module.partition('.')[0]}.{owner}{name}"
        return self._called(full_name, formula, function, args, kwargs)

    def _called(
        self,
        name: str,
        formula: Formula | None,
        real: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Applies a formula, if there is one that takes these arguments, and then any `out`."""
        if formula and (later := _keywords_from_out(name.rpartition(".")[2], args)):
            args, kwargs = args[: -len(later)], {**kwargs, **later}
        own = {key: each for key, each in kwargs.items() if not _is_idle(key, each)}
        (out,), reason = spread([own.pop("out", None)]), None
        own.pop("like", None)
        if isinstance(formula, functools.partial) and "where" in own and out is not None:
            return _stored(out, MATH["where"](own.pop("where"), formula(*args, **own), out), name)
        if formula:
            try:
                inspect.signature(formula).bind(*args, **own)
            except TypeError as error:
                reason = (
                    f"with these arguments, it {error}"
                    if "got" in str(error)
                    else f"it has {error}"
                )
            else:
                return (
                    formula(*args, **own)
                    if out is None
                    else _stored(out, formula(*args, **own), name)
                )
        if (constants := self._as_constants([[*args], dict(kwargs)])) is None:
            raise unsupported(name, [*FUNCTIONS, *UFUNCS], reason)
        return real(*constants[0], **constants[1])

    def _as_constants(self, arguments: Any) -> Any:
        """Some arguments with real arrays for their stand-ins, or None if one is no constant."""
        known = {
            id(e): current_trace().value_of(e._operand.rounded) for e in leaves(arguments, Traced)
        }
        if any(each is None for each in known.values()):
            return None

        def real(x: Traced) -> Any:
            values = np.array(known[id(x)])
            values.flags.writeable = False  # or a write to it would be lost
            return self._library.upload(values) if x._is_tensor else x._real_class(values.item())

        return map_leaves(map_leaves(arguments, Varying, as_number), Traced, real)


def _name_of(function: Any) -> str:
    """A function's name in NumPy. CuPy's ufuncs have prefixes, as in `cupyx_scipy_special_erf`."""
    name = getattr(function, "__name__", None) or type(function).__name__
    return str(name).removeprefix("cupyx_scipy_special_").removeprefix("cupy_").lstrip("_")


def _keywords_from_out(name: str, args: Sequence[Any]) -> dict[str, Any]:
    """The positional arguments from `out` on, by name, as in `x.sum(0, None, None, True)`."""
    try:
        parameters = inspect.signature(vars(np)[name]).parameters.values()
        names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        return dict([*zip(names, args, strict=False)][names.index("out") :])
    except (KeyError, ValueError):  # it has no `out`, or NumPy does not tell where
        return {}


def _is_idle(keyword: str, value: object) -> bool:
    return isinstance(value, str | bool | None) and value in _IDLE.get(keyword, ())


def _as_an_operator(name: str, operands: Sequence[Any]) -> Traced | None:
    """The result of `np.float32(2) * x` or its like, or None if no operator called the ufunc."""
    if (symbol := modules.operator_in_progress()) is None:
        return None
    if name in _COMPARISONS:
        return getattr(ops, _COMPARISONS[name])(*map(_weak, operands))  # type: ignore[no-any-return]
    if symbol not in _OPERATORS:
        raise _real_target(f"`{symbol}`")
    return getattr(ops, _OPERATORS[symbol])(*map(_weak, operands))  # type: ignore[no-any-return]


def _weak(given: Any) -> Any:
    """NumPy hands on its scalar as an array with no axes, for a comparison."""
    return given.item() if type(given) is np.ndarray and not given.ndim else given


def _real_target(name: str) -> ProgramError:
    return ProgramError(
        f"{name} cannot write traced values into an array of constants: make that with zeros, "
        "ones, empty, full or zeros_like"
    )


def _stored(out: Any, result: Traced, name: str) -> Traced:
    if not isinstance(out, Traced):
        raise _real_target(name)
    if not np.can_cast((found := array(result)).dtype.numpy, out.dtype.numpy, "same_kind"):
        raise ProgramError(f"{name} cannot store a {found} in a {out}")
    out[...] = found
    return out


def _of_ufunc(name: str, method: str) -> Formula | None:
    """The formula for a ufunc, or for its method such as `reduce`."""
    if method in ("reduce", "accumulate"):
        fold = FUNCTIONS.get(_FOLDS.get(name, (None, None))[method == "accumulate"] or "")
        return fold and functools.wraps(fold)(
            lambda a, axis=0, *args, **kwargs: fold(a, axis, *args, **kwargs)
        )
    if name not in UFUNCS:
        return None
    if method == "outer":
        return lambda a, b: applied(name, [array(a)[..., *[None] * array(b).ndim], b])
    if method == "at":
        return _add_at if name == "add" else None
    return functools.partial(_ufunc, name) if method == name else None


def _ufunc(name: str, *operands: Any, dtype: object = None) -> Traced:
    """A ufunc's call, in which the operand after its inputs is its `out`."""
    count = getattr(getattr(np, name, None), "nin", len(operands))
    found = applied(name, operands[:count], dtype)
    return _stored(operands[count], found, name) if operands[count:] else found


def _add_at(a: Any, indices: Any, b: Any) -> None:
    if not isinstance(a, Traced):
        raise _real_target("add.at")
    indexing.assign(a, indices, array(operand(b), a.dtype), accumulates=True)
