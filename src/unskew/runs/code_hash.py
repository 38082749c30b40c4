"""Hashes of code, to tell whether a stored result or another machine has the same."""

import ast
import hashlib
import pickle
import sys
import sysconfig
from collections.abc import Iterator
from functools import cached_property
from importlib.metadata import version
from importlib.util import decode_source, find_spec, resolve_name
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from unskew.methods.method_checks import names_in
from unskew.progress import IMPORTED_AT
from unskew.text import short_hash

_PACKAGE = Path(__file__).parents[1]
_STANDARD = Path(sysconfig.get_path("stdlib"))


class Opaque(Exception):
    """The code cannot be compared. The message says why."""


def _text_hash(file: Path) -> str:
    return hashlib.sha256(decode_source(file.read_bytes()).encode()).hexdigest()


# At import, since the files may be upgraded while a run goes on.
_OURS = {f.relative_to(_PACKAGE).as_posix(): _text_hash(f) for f in _PACKAGE.rglob("*.py")}


def own_source(*folders: str) -> str:
    """Of these folders of unskew, or of all of it."""
    return short_hash(sorted(each for each in _OURS.items() if each[0].startswith(folders or "")))


def source_hash(*code: Any) -> str:
    """Of the files that define some classes, functions or instances, and that those import.

    It is the same on every machine, whatever its versions of Python and the libraries.
    """
    kinds = (each if hasattr(each, "__qualname__") else type(each) for each in code)
    modules = {base.__module__ for kind in kinds for base in getattr(kind, "__mro__", [kind])}
    files = {file for module in modules for file in _files_of(module, set(), is_root=True)}
    return short_hash(sorted(map(_text_hash, files)))


def code_hash(*roots: Any) -> str:
    """Of the source behind some objects, and of the values that they hold or read."""
    digest = hashlib.sha256()
    describer = _Describer(SimpleNamespace(write=digest.update), protocol=5)
    describer.fast, describer.seen, describer.files = True, {}, set()  # a memo would go by identity
    try:
        describer.dump(roots)
    except (pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise Opaque(f"the code holds something that cannot be compared ({error})") from None
    for file in describer.files:
        if not _is_installed(file) and file.stat().st_mtime > IMPORTED_AT:
            raise Opaque(f"{file} has changed since unskew was imported")
    versions = [version(name).partition("+")[0] for name in ("numpy", "scipy", "timm", "torch")]
    return short_hash([digest.hexdigest(), sorted(map(_text_hash, describer.files)), versions])


class _Describer(pickle.Pickler):
    """Pickles for the hash alone, with what a pickle leaves out of classes and functions."""

    seen: dict[int, Any]
    files: set[Path]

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
            self.files |= {*_files_of(value.__name__, set())}
            return value.__name__
        if not isinstance(value, type | FunctionType) and not hasattr(value, "cache_info"):
            return None
        name = f"{value.__module__}.{value.__qualname__}"
        if id(value) in self.seen:
            return name
        self.seen[id(value)] = value
        self.files |= {*_files_of(value.__module__, set(), is_root=True)}
        return name, list(_contents(value))


def _contents(code: Any) -> Iterator[Any]:
    """What a class or a function was given when it was made, or has been given since."""
    is_users = _is_users(code.__module__)
    if isinstance(code, type):
        yield code.__bases__
        members = vars(code).items() if is_users else ()
        yield [
            (k, v)
            for k, v in members
            if isinstance(v, FunctionType) or not k.startswith(("__", "_abc"))
        ]
    elif not isinstance(code, FunctionType):
        yield code.__wrapped__
    elif is_users or "<locals>" in code.__qualname__:
        names = list(names_in(code.__code__)) if _is_users(code.__globals__["__name__"]) else []
        read = {name: code.__globals__[name] for name in names if name in code.__globals__}
        yield list(code.__code__.co_positions())  # which of the file's functions it is
        yield code.__defaults__, code.__kwdefaults__, vars(code), read
        yield [cell.cell_contents for cell in code.__closure__ or ()]
        for module in (
            m for m in read.values() if isinstance(m, ModuleType) and _is_users(m.__name__)
        ):
            yield [vars(module).get(name) for name in names]


def _files_of(module: str, visited: set[str], is_root: bool = False) -> Iterator[Path]:
    """A module's source, and that of the user's modules which it imports, even in a function."""
    file = _file_of(module)
    if file is None and module == "__main__":
        raise Opaque("some of the code has no source file, as in a notebook")
    if file is None or module in visited or (_is_installed(file) and not is_root):
        return
    visited.add(module)
    yield file
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    for node in () if _is_installed(file) else ast.walk(ast.parse(file.read_bytes())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom) and (package or not node.level):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            names = [parent, *(f"{parent}.{alias.name}" for alias in node.names)]
        for name in (name for name in names if _is_users(name.partition(".")[0])):
            yield from _files_of(name, visited)


def _file_of(module: str) -> Path | None:
    """None for unskew, whose source is hashed apart, and for Python's own modules."""
    try:
        spec = None if module in sys.modules else find_spec(module)
    except (ImportError, ValueError):
        return None
    file = Path((spec.origin if spec else getattr(sys.modules.get(module), "__file__", "")) or "")
    is_standard = file.is_relative_to(_STANDARD) and not _is_installed(file)
    is_source = file.suffix == ".py" and file.is_file()
    return file if is_source and not (is_standard or file.is_relative_to(_PACKAGE)) else None


def _is_users(module: str) -> bool:
    file = _file_of(module)
    is_namespace = getattr(sys.modules.get(module), "__file__", "") is None
    return not _is_installed(file) if file else is_namespace


def _is_installed(file: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
