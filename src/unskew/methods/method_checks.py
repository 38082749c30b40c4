"""Slips in a user's method that would otherwise fail far from their cause, or not at all."""

import difflib
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor

from unskew.errors import InputError, UnskewWarning
from unskew.tensors import Tensors


def tensors_from(hook: str, value: Any) -> Tensors:
    """What a hook returned, if that is a dictionary of tensors."""
    if not isinstance(value, Mapping):
        raise InputError(
            f"The method's {hook} must give a dictionary of named tensors, but gave "
            f"{type(value).__name__}."
        )
    for name, each in value.items():
        if not isinstance(each, Tensor):
            raise InputError(
                f"The method's {hook} gave {type(each).__name__} for {name!r}. Make it a tensor."
            )
    return dict(value)


def check_type(what: str, value: Any, kind: type, many: bool = False) -> None:
    members = value if many and isinstance(value, Collection) else [value]
    if (many and members is not value) or not all(isinstance(each, kind) for each in members):
        wanted = f"a list of {kind.__name__}" if many else f"of the type {kind.__name__}"
        raise InputError(f"{what} must be {wanted}, and not {value!r:.80}.")


def check_arguments(what: str, function: Callable[..., Any] | None, *names: str) -> None:
    try:
        if function is not None:
            inspect.signature(function).bind(*names)
    except TypeError:
        raise InputError(f"{what} must be a function of ({', '.join(names)}).") from None


def warn_of_unused(method: type, base: type) -> None:
    """A function that is named like a hook, but is none, and that nothing else in it names."""
    functions = {
        name: value
        for each in reversed(method.__mro__)
        for name, value in vars(each).items()
        if isinstance(value, FunctionType)
    }
    every = (v for each in method.__mro__ for v in vars(each).values() if hasattr(v, "__code__"))
    named = {name for function in every for name in names_in(function.__code__)}
    hooks = [name for name in vars(base) if not name.startswith("_")]
    advice = {name: f"Did you mean `{name}`?" for name in hooks}
    advice |= dict.fromkeys(["measure", "update"], "Pass it to an Exchange in `exchanges`.")
    advice["loss"] = "Pass it to a Phase in `phases`."
    for name in sorted(functions.keys() - named - set(hooks)):
        for close in difflib.get_close_matches(name, advice, n=1, cutoff=0.85):
            message = f"{method.__name__}.{name} is no hook, and is never used. {advice[close]}"
            warnings.warn(message, UnskewWarning, stacklevel=1)


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
