"""The tasks, inputs or heads that there are, by name."""

import pkgutil
from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.metadata import entry_points
from typing import TypeVar

from unskew.errors import InputError
from unskew.text import suggest

T = TypeVar("T")


class Registry(Mapping[str, T]):
    """Each file of `package` adds its own, and so does each entry point of the group `package`."""

    def __init__(self, what: str, package: str) -> None:
        self._what, self._package = what, package
        self._added: dict[str, T] = {}
        self._is_loaded = False

    def add(self, name: str, member: T) -> None:
        self._added[name] = member

    def __getitem__(self, name: str) -> T:
        if name not in self:
            raise InputError(
                f"Unknown {self._what} {name!r}.{suggest(name, self)} Use one of "
                f"{', '.join(self)}. If it is your own, first import the module that defines it."
            )
        return self._added[name]

    def __contains__(self, name: object) -> bool:
        return name in self._added or name in self._all()

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._all()))

    def __len__(self) -> int:
        return len(self._all())

    def _all(self) -> dict[str, T]:
        if not self._is_loaded:
            self._is_loaded = True
            for module in pkgutil.iter_modules(import_module(self._package).__path__):
                import_module(f"{self._package}.{module.name}")
            for plugin in entry_points(group=self._package):
                plugin.load()
        return self._added
