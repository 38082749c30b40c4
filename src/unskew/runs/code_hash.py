"""Hashes of code, to tell whether a stored result or another machine has the same."""

import hashlib
import pickle
from collections.abc import Iterable, Iterator
from functools import cached_property
from importlib.metadata import packages_distributions, version
from importlib.util import decode_source
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from unskew.methods.method_checks import names_in
from unskew.progress import IMPORTED_AT
from unskew.runs.user_sources import Opaque, Sources
from unskew.text import short_hash

LIBRARIES = ("numpy", "scipy", "timm", "torch", "torchvision", "transformers")
"""They count by their versions, however they were installed."""
_PACKAGE = Path(__file__).parents[1]


def _text_hash(file: Path) -> str:
    return hashlib.sha256(decode_source(file.read_bytes()).encode()).hexdigest()


# At import, since the files may be upgraded while a run goes on.
_OURS = {f.relative_to(_PACKAGE).as_posix(): _text_hash(f) for f in _PACKAGE.rglob("*.py")}


def own_source(*folders: str) -> str:
    """Of these folders of unskew, or of all of it."""
    return short_hash(sorted(each for each in _OURS.items() if each[0].startswith(folders or "")))


def source_hash(*code: Any) -> str:
    """Of the user's files behind some classes, functions or instances, and of a network's layers.

    It is the same on every machine, whatever its versions of Python and the libraries.
    """
    layers = [layer for each in code if isinstance(each, nn.Module) for layer in each.modules()]
    kinds, sources = list(map(_definition, [*code, *layers])), Sources(_packages(code))
    for kind in kinds:
        for base in getattr(kind, "__mro__", [kind]):
            sources.add(base.__module__)
    texts = sorted(map(_text_hash, sources.files))
    return short_hash([texts, [type(layer).__name__ for layer in layers]])


def _definition(code: Any) -> Any:
    return code if hasattr(code, "__qualname__") else type(code)


def _packages(code: Iterable[Any]) -> set[str]:
    """Those that some code comes from are the user's, even if pip installed them."""
    return {_definition(each).__module__.partition(".")[0] for each in code} - {*LIBRARIES}


def code_hash(*roots: Any) -> str:
    """Of the source behind some objects, and of the values that they hold or read."""
    digest = hashlib.sha256()
    describer = _Describer(SimpleNamespace(write=digest.update), protocol=5)
    describer.fast = True  # a memo would go by identity
    describer.seen, describer.sources = {}, Sources(_packages(roots))
    try:
        describer.dump(roots)
    except (pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise Opaque(f"the code holds something that cannot be compared ({error})") from None
    for file in describer.sources.files:
        if file.stat().st_mtime > IMPORTED_AT:
            raise Opaque(f"{file} has changed since unskew was imported")
    installed = packages_distributions() if describer.sources.libraries - {*LIBRARIES} else {}
    names = {*LIBRARIES, *(d for p in describer.sources.libraries for d in installed.get(p, ()))}
    versions = [version(name).partition("+")[0] for name in sorted(names)]
    return short_hash(
        [digest.hexdigest(), sorted(map(_text_hash, describer.sources.files)), versions]
    )


class _Describer(pickle.Pickler):
    """Pickles for the hash alone, with what a pickle leaves out of classes and functions."""

    seen: dict[int, Any]
    sources: Sources

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return str(value.dtype), tuple(value.shape), hashlib.sha256(content.data).digest()
        if isinstance(value, torch.nn.Module):  # its hooks are filed under running numbers
            state = vars(value).items()
            return type(value), [(k, [*v.values()] if k.endswith("hooks") else v) for k, v in state]
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, property | staticmethod | classmethod | cached_property):
            return tuple(getattr(value, name, None) for name in ("fget", "__func__", "func"))
        if isinstance(value, ModuleType):
            self.sources.add(value.__name__)
            return value.__name__
        if not isinstance(value, type | FunctionType) and not hasattr(value, "cache_info"):
            return None
        name = f"{value.__module__}.{value.__qualname__}"
        if id(value) in self.seen:
            return name
        self.seen[id(value)] = value
        self.sources.add(value.__module__)
        return name, list(self._contents(value))

    def _contents(self, code: Any) -> Iterator[Any]:
        """What a class or a function was given when it was made, or has been given since."""
        is_users = self.sources.is_users
        if isinstance(code, type):
            yield code.__bases__
            members = vars(code).items() if is_users(code.__module__) else ()
            yield [
                (k, v)
                for k, v in members
                if isinstance(v, FunctionType) or not k.startswith(("__", "_abc"))
            ]
        elif not isinstance(code, FunctionType):
            yield code.__wrapped__
        elif is_users(code.__module__) or "<" in code.__qualname__:
            names = list(names_in(code.__code__)) if is_users(code.__globals__["__name__"]) else []
            read = {name: code.__globals__[name] for name in names if name in code.__globals__}
            yield list(code.__code__.co_positions())  # which of the file's functions it is
            yield code.__defaults__, code.__kwdefaults__, vars(code), read
            yield [cell.cell_contents for cell in code.__closure__ or ()]
            for value in read.values():
                if isinstance(value, ModuleType) and is_users(value.__name__):
                    yield [vars(value).get(name) for name in names]
