"""What decides how a module, a class or an instance behaves, without Python's bookkeeping."""

import copyreg
import dataclasses
import hashlib
import inspect
import io
import struct
import threading
import weakref
from collections.abc import Iterator
from enum import Enum
from functools import cached_property
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, get_origin

import numpy as np
import torch
from pydantic import BaseModel
from torch import nn

from unskew.runs.code.libraries import is_standard

_BOOKKEEPING = {
    *("_abc_impl", "_is_protocol", "_is_runtime_protocol"),
    *("_make", "_replace", "_asdict"),  # of a named tuple
    *("_backward_cls", "model_fields", "model_computed_fields"),  # of PyTorch and pydantic
}
_ANNOTATIONS = ("TypeVar", "ParamSpec", "TypeAliasType", "NewType", "_SpecialForm")
_SLOTS = ("getset_descriptor", "member_descriptor", "_tuplegetter")
_DECIDES_NOTHING = (
    *(type(threading.Lock()), type(threading.RLock())),
    *(weakref.WeakKeyDictionary, weakref.WeakValueDictionary),  # caches
)


class Opaque(Exception):
    """Code depends on something that cannot be compared with another of its kind."""


def counts(name: str, value: Any) -> bool:
    """Whether a global matters. A name for a type does not, and each version spells it anew."""
    return not (is_dunder(name) or get_origin(value) or type(value).__name__ in _ANNOTATIONS)


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def module_state(module: ModuleType) -> list[tuple[str, Any]]:
    return sorted((k, v) for k, v in vars(module).items() if counts(k, v))


def class_state(cls: type) -> Iterator[Any]:
    yield cls.__bases__, type(cls)
    attributes = {k: v for k, v in vars(cls).items() if _is_authored(k, v)}
    if issubclass(cls, Enum):
        attributes = {k: v for k, v in attributes.items() if not k.startswith("_")}
    yield tuple(sorted(attributes.items()))
    if dataclasses.is_dataclass(cls):
        yield tuple((f.name, f.default, f.default_factory) for f in dataclasses.fields(cls))
    if issubclass(cls, BaseModel):
        for name, field in cls.model_fields.items():
            limits = tuple(getattr(each, "func", None) or repr(each) for each in field.metadata)
            default = field.default_factory or (... if field.is_required() else field.default)
            yield name, field.annotation, default, limits


def _is_authored(name: str, value: Any) -> bool:
    if name in _BOOKKEEPING or type(value).__name__ in _SLOTS:
        return False
    if not is_dunder(name):
        return True
    if isinstance(value, staticmethod | classmethod | property):
        value = value.fget if isinstance(value, property) else value.__func__
    function = inspect.unwrap(value) if isinstance(value, FunctionType) else None
    if not isinstance(function, FunctionType):
        return False
    home = str(function.__globals__.get("__name__")).partition(".")[0]
    is_generated = function.__code__.co_qualname.startswith("__create_fn__")  # by a dataclass
    return not (is_generated or is_standard(home) or home.startswith(("namedtuple_", "pydantic")))


def instance_state(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if kind is list:
        return "list", *value
    if kind in (dict, MappingProxyType):
        return "dict", *value.items()
    if isinstance(value, nn.Module):
        return kind, *_network_state(value)
    if isinstance(value, torch.Tensor):
        return kind, *_tensor_state(value)
    if kind is np.ndarray or isinstance(value, np.generic):
        content = value.tolist() if value.dtype.hasobject else value.tobytes()
        return "array", str(value.dtype), value.shape, content
    if isinstance(value, Enum):
        return kind, value.name, value.value
    if isinstance(value, BaseModel):
        return kind, *value
    if isinstance(value, MethodType):
        return "method", value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod):
        return kind, value.__func__
    if isinstance(value, property):
        return kind, value.fget, value.fset
    if isinstance(value, cached_property):
        return kind, value.func
    if isinstance(value, struct.Struct):
        return kind, value.format
    if isinstance(value, weakref.ref):
        return "reference", value()
    if kind.__name__ == "_lru_cache_wrapper":
        return "cached", value.__wrapped__
    if kind.__name__ == "_GeneratorContextManager" and hasattr(value, "func"):  # as a decorator
        return "context", value.func, value.args, value.kwds
    if kind.__name__ in _ANNOTATIONS:
        return "annotation", value.__name__
    if isinstance(value, _DECIDES_NOTHING) or _is_output(value):
        return ("inert",)
    if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType | None):
        raise Opaque(f"the compiled function {value.__name__}")
    return _as_copied(value)


def _is_output(value: Any) -> bool:
    return isinstance(value, io.IOBase) and (value.closed or value.writable())


def _network_state(module: nn.Module) -> Iterator[Any]:
    blank = vars(nn.Module())
    for name, value in sorted(vars(module).items()):
        if name not in blank:
            yield name, value
        elif "hooks" in name:  # their keys count up through the life of the process
            yield from ((name, hook) for hook in value.values())
        elif value:
            yield name, tuple(value.items()) if isinstance(value, dict) else value


def _tensor_state(tensor: torch.Tensor) -> tuple[Any, ...]:
    if nn.parameter.is_lazy(tensor):
        return ()
    try:
        dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        flat = torch.empty(dense.shape, dtype=dense.dtype, device="cpu").copy_(dense).flatten()
        content = hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()
    except NotImplementedError:
        raise Opaque("a tensor whose values cannot be read") from None
    hooks = tuple((tensor._backward_hooks or {}).values())
    return str(tensor.dtype), tuple(tensor.shape), tensor.requires_grad, content, hooks


def _as_copied(value: Any) -> tuple[Any, ...]:
    """What `copy` would make a new one from."""
    kind = type(value)
    try:
        reducer = copyreg.dispatch_table.get(kind)
        recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(recipe, str):
            return kind, recipe
        parts = tuple(tuple(part) if isinstance(part, Iterator) else part for part in recipe)
    except Exception:  # each kind of object refuses in its own way
        raise Opaque(f"a {kind.__name__} object, whose state cannot be read") from None
    return kind, *parts
