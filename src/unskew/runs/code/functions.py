"""What a compiled function does, and what it takes from outside itself."""

import ast
import dis
import hashlib
import warnings
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


@lru_cache(4096)
def bytecode(code: CodeType) -> str:
    """A hash of all of a code object but its file and its line numbers."""
    return _sha256(
        *(code.co_code, code.co_exceptiontable, code.co_flags, _constant(code.co_consts)),
        *(code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
        *(code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
    )


def syntax(code: CodeType) -> str | None:
    """A hash of a function that every version of Python shares.

    None if it has no file, or the file no longer compiles to this very code.
    """
    try:
        return _syntax_in(Path(code.co_filename).read_bytes(), code)
    except (OSError, SyntaxError, ValueError):
        return None


@lru_cache(4096)
def _syntax_in(source: bytes, code: CodeType) -> str | None:
    tree, compiled = _compiled(source)
    on_its_line = [
        each
        for each in compiled
        if (each.co_name, each.co_firstlineno) == (code.co_name, code.co_firstlineno)
    ]
    if code not in on_its_line:
        return None
    definitions = [node for line, node in tree if line == code.co_firstlineno]
    return _sha256(on_its_line.index(code), _plain(definitions))  # a line may hold several lambdas


@lru_cache(4096)
def globals_named(code: CodeType) -> list[tuple[str, ...]]:
    """Each global with the attributes that follow it, such as ("helpers", "loss")."""
    chains: list[list[str]] = []
    for each in _nested(code):
        is_open = False
        for step in _instructions(each):
            if step.opname in _LOADS_GLOBAL:
                chains.append([step.argval])
                is_open = True
            elif is_open := is_open and step.opname in _LOADS_ATTRIBUTE:
                chains[-1].append(step.argval)
    return sorted(set(map(tuple, chains)))


@lru_cache(4096)
def imports_made(code: CodeType) -> list[tuple[str, tuple[str, ...]]]:
    """Each module that the function imports, with leading dots, and the names taken from it."""
    found = set()
    for each in _nested(code):
        steps = _instructions(each)
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                found.add(("." * level.argval + step.argval, names.argval or ()))
    return sorted(found)


def _sha256(*values: Any) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def _constant(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_constant, value))
    if isinstance(value, frozenset):  # its order differs from process to process
        return sorted(map(ascii, value))
    return {"code": bytecode(value)} if isinstance(value, CodeType) else value


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@lru_cache(128)
def _compiled(source: bytes) -> tuple[list[tuple[int, ast.AST]], list[CodeType]]:
    """A file's functions: as syntax, each with its first line, and as code."""
    with warnings.catch_warnings(action="ignore"):  # they were shown when it was imported
        tree = ast.parse(source)
        module = compile(tree, "", "exec", dont_inherit=True)
    definitions: list[tuple[int, ast.AST]] = [
        (min(part.lineno for part in [node, *getattr(node, "decorator_list", ())]), node)
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
    ]
    return definitions, list(_nested(module))


def _plain(node: Any) -> Any:
    """Empty fields are left out, since each version of Python adds some."""
    if isinstance(node, list):
        return [_plain(each) for each in node]
    if isinstance(node, ast.JoinedStr):  # some versions of Python put empty text in an f-string
        return ["f", *(_plain(part) for part in node.values if getattr(part, "value", 0) != "")]
    if not isinstance(node, ast.AST):
        return node
    fields = ast.iter_fields(node)
    return type(node).__name__, {k: _plain(v) for k, v in fields if v is not None and v != []}
