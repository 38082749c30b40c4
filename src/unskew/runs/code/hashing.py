"""A hash of code as it is loaded, with everything that it can reach.

Files would not do: they can be edited after an import, and a notebook has none. The hash has no
address, file name or line number in it, so it is the same in every process.
"""

import hashlib
import pkgutil
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib import import_module
from importlib.util import resolve_name
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, get_args, get_origin

from unskew.runs.code import libraries
from unskew.runs.code.functions import bytecode, globals_named, imports_made, syntax
from unskew.runs.code.objects import (
    Opaque,
    class_state,
    counts,
    instance_state,
    is_dunder,
    module_state,
)

DECISIVE = (
    *("data", "engine", "methods", "metrics", "models", "privacy", "randomness", "tensors"),
    *("runs.results", "runs.run_config", "workflows.training"),
)
"""The parts of unskew that decide a result. The rest counts by name alone."""

_PLAIN = (type(None), type(...), bool, int, float, complex, str)
_CHOOSES_CODE_AT_RUN_TIME = {"eval", "exec", "globals", "__import__"}
_LOADS_CODE_AT_RUN_TIME = {"import_module", "spec_from_file_location", "run_path", "run_module"}


def code_hash(*roots: Any, portable: bool = False, own: Iterable[str] = ()) -> str:
    """Raises Opaque where the code depends on something that cannot be compared.

    A `portable` hash is the same under other versions of Python and of the frameworks. The modules
    in `own` count by their code, with all their package, even if pip installed them.
    """
    walk = _Walk(portable, {module.partition(".")[0] for module in own})
    digest = walk.digest(roots)
    frameworks = set(libraries.FRAMEWORKS)
    counted = walk.libraries - frameworks if portable else walk.libraries | frameworks
    versions = {name: libraries.version_of(name) for name in sorted(counted)}
    return hashlib.sha256(ascii([digest, versions]).encode()).hexdigest()


def decisive_modules() -> list[ModuleType]:
    return [import_module(name) for name in _decisive_names()]


@cache
def _decisive_names() -> list[str]:
    names = [f"unskew.{part}" for part in DECISIVE]
    for name in list(names):
        path = getattr(import_module(name), "__path__", [])
        names += [found.name for found in pkgutil.walk_packages(path, f"{name}.")]
    return names


class _Walk:
    """Objects are numbered as they are met and described in turn, which allows for cycles."""

    def __init__(self, portable: bool, own: set[str]) -> None:
        self.portable, self.own = portable, own - set(libraries.FRAMEWORKS)
        self.libraries: set[str] = set()
        """The installed packages that the user's code names."""
        self._numbers: dict[int, tuple[int, Any]] = {}  # holds each object, so no id is used again
        self._waiting: deque[tuple[Any, str]] = deque()
        self._owner = ""
        """The function, class or module from which the current object was reached."""
        self._by_name: dict[tuple[str, bool], bool] = {}

    def digest(self, root: Any) -> str:
        digest = hashlib.sha256(self._text(root).encode())
        while self._waiting:
            value, self._owner = self._waiting.popleft()
            try:
                digest.update(self._text(self._parts(value)).encode())
            except (Opaque, RecursionError) as error:
                raise Opaque(f"{self._owner or 'it'} depends on {error}") from None
        return digest.hexdigest()

    def _text(self, value: Any) -> str:
        """Equal constants may or may not be one object, so they are written out, not numbered."""
        kind = type(value)
        if kind in _PLAIN:
            return hex(value) if kind is int else ascii(value)
        if kind in (bytes, memoryview):
            return f"bytes:{hashlib.sha256(value).hexdigest()}"
        if kind is tuple:
            return f"({','.join(map(self._text, value))})"
        if kind in (set, frozenset):
            return f"set{self._text(tuple(sorted(value, key=self._rank)))}"
        if isinstance(value, PurePath):  # each machine has its own folders
            return f"path:{value.name if self.portable and value.is_absolute() else str(value)!a}"
        if origin := get_origin(value):
            name = getattr(origin, "__name__", "").removesuffix("Type")  # two spellings of Union
            return f"{name}{self._text(get_args(value))}"
        if name := self._library_name(value):
            return name
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self._numbers), value
            self._waiting.append((value, self._owner))
        return f"#{self._numbers[id(value)][0]}"

    def _rank(self, member: Any) -> str:
        """A set's own order differs from process to process."""
        if isinstance(member, type | FunctionType) and "<" not in member.__qualname__:
            return f"{member.__qualname__} {member.__module__}"
        return _Walk(self.portable, self.own).digest(member)

    def _library_name(self, value: Any) -> str | None:
        if isinstance(value, ModuleType):
            return f"module:{value.__name__}" if self._counts_by_name(value.__name__) else None
        name = getattr(value, "__name__", None) if callable(value) else None
        if not isinstance(name, str):
            return None
        if isinstance(value, type) and issubclass(value, BaseException):
            return name  # it decides no result, and a compiled one often names no real module
        home = getattr(value, "__module__", None)
        if not isinstance(home, str):
            home = type(getattr(value, "__self__", value)).__module__
        # What a library has made on request, such as a closure, is not found under its name.
        is_found = getattr(sys.modules.get(home), "__dict__", {}).get(name) is value
        is_compiled = isinstance(value, BuiltinFunctionType) and isinstance(
            value.__self__, ModuleType | type | None
        )
        if (is_found or is_compiled) and self._counts_by_name(home):
            return name if self.portable else f"{home}.{name}"  # versions move things about
        return None

    def _counts_by_name(self, module: str) -> bool:
        package, is_ours = module.partition(".")[0], self._owner.startswith("unskew.")
        if package == "unskew":
            return module not in _decisive_names()
        if (package, is_ours) not in self._by_name:
            is_library = libraries.is_installed if is_ours else libraries.is_released
            is_standard = libraries.is_standard(package)
            by_name = is_standard or (package not in self.own and is_library(package))
            if by_name and not is_standard and not is_ours:
                self.libraries.add(package)
            self._by_name[package, is_ours] = by_name
        return self._by_name[package, is_ours]

    def _parts(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, ModuleType):
            self._owner = value.__name__
            return "module", *module_state(value)
        if isinstance(value, type):
            self._owner = f"{value.__module__}.{value.__qualname__}"
            return "class", value.__name__, *class_state(value)
        if isinstance(value, FunctionType):
            return "function", *self._function(value)
        return instance_state(value)

    def _function(self, function: FunctionType) -> Iterator[Any]:
        code, home = function.__code__, str(function.__globals__.get("__name__"))
        if self._counts_by_name(home):
            if self.portable and (wrapped := vars(function).get("__wrapped__")):
                # Its syntax shows the decorator, whose insides vary by version.
                yield wrapped, vars(function).get("registry")  # of functools.singledispatch
                return
            yield code.co_qualname
        else:
            self._owner = f"{home}.{code.co_qualname}"
            yield (self.portable and syntax(code)) or bytecode(code)
            yield from self._globals(function)
            if not home.startswith("unskew."):  # ours put off imports that decide nothing
                yield from self._imports(function)
        yield function.__defaults__, function.__kwdefaults__
        yield tuple((k, v) for k, v in vars(function).items() if not is_dunder(k))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                yield name, cell.cell_contents
            except ValueError:  # not assigned yet
                yield name

    def _globals(self, function: FunctionType) -> Iterator[Any]:
        known = function.__globals__
        for chain in globals_named(function.__code__):
            name, *attributes = chain
            if (name in _CHOOSES_CODE_AT_RUN_TIME and name not in known) or (
                _LOADS_CODE_AT_RUN_TIME.intersection(chain) or chain[:2] == ("sys", "modules")
            ):
                raise Opaque(f"code that `{'.'.join(chain)}` finds as it runs")
            if name in known and counts(name, known[name]):
                yield chain, self._attribute(known[name], attributes)

    def _attribute(self, value: Any, names: Sequence[str]) -> Any:
        """Of a helper module, only the part that is named counts."""
        for place, name in enumerate(names):
            if not isinstance(value, ModuleType):
                break
            if value.__name__ != "unskew" and self._counts_by_name(value.__name__):
                return value, self._patch(value, names[place:])
            value = None if is_dunder(name) else getattr(value, name, None)
        return value

    def _patch(self, library: Any, names: Iterable[str]) -> Any:
        """The user's own function, where one was put in the place of a library's."""
        for name in names:
            library = vars(library).get(name) if isinstance(library, ModuleType) else library
        if not isinstance(library, FunctionType):
            return None
        return None if self._counts_by_name(str(library.__globals__.get("__name__"))) else library

    def _imports(self, function: FunctionType) -> Iterator[Any]:
        """The user's modules are imported now, as they will be once the function runs."""
        for relative, names in imports_made(function.__code__):
            if _LOADS_CODE_AT_RUN_TIME.intersection(names) or relative == "importlib":
                raise Opaque(f"code that `{relative}` finds as it runs")
            try:
                name = resolve_name(relative, function.__globals__.get("__package__"))
                if name != "unskew" and self._counts_by_name(name):
                    continue
                module = __import__(name, fromlist=names)
            except ImportError:  # the function may do without it
                yield relative
            else:
                yield tuple(getattr(module, each, None) for each in names) or module
