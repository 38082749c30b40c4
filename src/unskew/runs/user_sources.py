"""Finds the source files of a user's code, without importing any."""

import ast
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path


class Opaque(Exception):
    """The code cannot be compared. The message says why."""


class Sources:
    def __init__(self, packages: Collection[str]) -> None:
        """`packages` are the user's even if they are installed."""
        self.packages = packages
        self.files: set[Path] = set()
        self.libraries: set[str] = set()
        """The installed packages that were met."""

    def add(self, module: str) -> None:
        """With the user's modules that it imports, even inside a function."""
        file, top = _file_of(module), module.partition(".")[0]
        if file is None and module == "__main__":
            raise Opaque("some of the code has no source file, as in a notebook")
        if not self.is_users(module):
            self.libraries |= {top} if file and _is_installed(file) and top != "unskew" else set()
        elif file and file not in self.files:
            self.files.add(file)
            for name in _imports(
                file, module if file.stem == "__init__" else module.rpartition(".")[0]
            ):
                self.add(name)

    def is_users(self, module: str) -> bool:
        top, file = module.partition(".")[0], _file_of(module)
        if top == "unskew" or file is None:
            return top != "unskew" and getattr(sys.modules.get(module), "__file__", "") is None
        is_standard = top in sys.stdlib_module_names and file.is_relative_to(sys.base_prefix)
        return not is_standard and (top in self.packages or not _is_installed(file))


def _imports(file: Path, package: str) -> Iterator[str]:
    with suppress(SyntaxError, ImportError):  # such a file or line is never run
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parent = resolve_name("." * node.level + (node.module or ""), package)
                yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))


def _file_of(module: str) -> Path | None:
    spec = None if module in sys.modules else _spec_of(module)
    file = Path((spec.origin if spec else getattr(sys.modules.get(module), "__file__", "")) or "")
    return file if file.suffix == ".py" and file.is_file() else None


def _spec_of(module: str) -> ModuleSpec | None:
    """`find_spec` would import the module's parents."""
    with suppress(ImportError, ValueError, KeyError):
        if not (parent := module.rpartition(".")[0]):
            return find_spec(module)
        if (spec := _spec_of(parent)) and spec.submodule_search_locations:
            return PathFinder.find_spec(module, spec.submodule_search_locations)
    return None


def _is_installed(file: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
