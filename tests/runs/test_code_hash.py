"""The hash changes with whatever can change a result, and with nothing else."""

import importlib
import subprocess
import sys
from types import ModuleType

import numpy as np
import pytest
import tifffile
import timm
import torch
from toy import QUICK, images, train, vectors

import unskew
from unskew.config.data import DataSettings
from unskew.data import load_federation
from unskew.engine.server import selection
from unskew.methods import METHODS
from unskew.runs.code import hashing, libraries
from unskew.runs.code.hashing import code_hash
from unskew.runs.code.objects import Opaque
from unskew.runs.run_config import RunConfig

IMPORTS = """\
import abc, contextlib, dataclasses, enum, functools, logging, pathlib, random, re, sys, threading
import typing, numpy as np, pydantic, torch, unskew
from torch import nn
"""

# Each defines `it`, and is tried with two numbers in place of the @.
PROGRAMS = {
    "constant": "def it(): return @",
    "nested": "def it(): return [lambda: x + @ for x in {'a', 'b', 'c'}]",
    "default": "def it(a=@): return a",
    "keyword default": "def it(*, a=@): return a",
    "closure": "def make(a): return lambda: a\nit = make(@)",
    "two lambdas": "it = (lambda: 1, lambda: 2)[@ - 1]",
    "partial": "it = functools.partial(nn.Linear, 4, out_features=@)",
    "global": "A = {'a': [@]}\ndef it(): return A",
    "global set": "A = {'a', 'b', ('c', @), nn.ReLU}\ndef it(): return A",
    "library function": "f = [torch.sin, torch.cos][@ - 1]\ndef it(x): return f(x)",
    "recursion": "def f(): return it() + @\ndef it(): return f()",
    "attribute of a function": "def it(): return it.a\nit.a = @",
    "decorated": "§torch.no_grad()\ndef it(): return @",
    "decorator's argument": "§torch.autocast('cpu', enabled=@ == 1)\ndef it(): return",
    "context": "§contextlib.contextmanager\ndef c(a): yield\n§c(@)\ndef it(): return",
    "cached": "§functools.cache\ndef f(): return @\ndef it(): return f()",
    "dispatched": "§functools.singledispatch\ndef it(x): return\nit.register(int, lambda x: @)",
    "class attribute": "class it: a = @",
    "base": "class A(abc.ABC):\n def __call__(self): return @\nclass it(A): pass",
    "property": "class it:\n §property\n def a(self): return @",
    "static method": "class it:\n §staticmethod\n def __new__(cls): return @",
    "bound method": "class A:\n def f(self): return self.a\na = A(); a.a = @; it = a.f",
    "slots": "class A: __slots__ = ['a']\nit = A(); it.a = @",
    "dataclass": "§dataclasses.dataclass(frozen=True)\nclass it: a: int = @",
    "named tuple": "class A(typing.NamedTuple): a: int\nit = A(@)",
    "enum": "class it(enum.Enum): A = @",
    "option": "class it(unskew.Method.Options): a: float | None = @",
    "option's limit": "class it(unskew.Method.Options): a: int = pydantic.Field(5, ge=@)",
    "validator": "class it(unskew.Method.Options):\n a: int = 0\n"
    " §pydantic.field_validator('a')\n §classmethod\n def f(cls, a): return a * @",
    "array": "it = np.arange(5000.0); it[2500] = @",
    "generator": "it = np.random.default_rng(@)",
    "pattern": "it = re.compile('@')",
    "path": "it = pathlib.Path('/weights/@.safetensors')",
    "harmless company": "log, lock, out = logging.getLogger('a'), threading.Lock(), sys.stderr\n"
    "draw, noise = random.random, np.random.normal\n"
    "def it(): return log, lock, out, draw, noise, __file__, @",
    "layer's setting": "it = nn.Sequential(nn.LeakyReLU(@))",
    "layer's attribute": "it = nn.Identity(); it.a = @",
    "weight": "it = nn.PReLU(init=@).bfloat16()",
    "buffer": "it = nn.Identity(); it.register_buffer('a', torch.tensor(@), persistent=False)",
    "hook": "it = nn.Identity(); it.register_forward_hook(lambda m, x, y: y * @)",
    "gradient": "class it(torch.autograd.Function):\n §staticmethod\n def backward(c, g): return @",
}
HELPED = [
    "import helper\ndef it(): return helper.f()",
    "from helper import f\ndef it(): return f()",
    "import helper\ndef it(name): return getattr(helper, name)",
    "def it():\n import helper\n return helper.f()",
    "def it():\n from helper import f as g\n return g()",
]


def text_of(program, number):
    return IMPORTS + program.replace("@", str(number)).replace("§", "@") + "\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes a module, and imports it anew."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(text, name="mine", folder=tmp_path):
        (folder / f"{name}.py").write_text(text)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield load
    for name in ("mine", "helper"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("kind", PROGRAMS)
def test_the_hash_follows_the_code_and_not_its_place(load, kind, portable):
    def hash_of(text):
        return code_hash(load(text).it, portable=portable)

    first = hash_of(text_of(PROGRAMS[kind], 1))
    assert first == hash_of("# moved down\n\n" + text_of(PROGRAMS[kind], 1))
    assert first != hash_of(text_of(PROGRAMS[kind], 2))


@pytest.mark.parametrize("program", HELPED)
def test_a_helper_module_counts_however_it_is_imported(load, program):
    def hash_with(number):
        load(f"def g(): return {number}\ndef f(): return g()", "helper")
        return code_hash(load(program).it)

    assert hash_with(1) == hash_with(1) != hash_with(2)


@pytest.mark.parametrize("portable", [False, True])
def test_an_edit_counts_only_once_it_is_loaded(load, tmp_path, portable):
    old = load("def it(): return 'old'").it
    (tmp_path / "mine.py").write_text("def it(): return 'new'")
    edited = code_hash(old, portable=portable)
    assert edited != code_hash(load("def it(): return 'new'").it, portable=portable)


def test_a_portable_hash_holds_no_bytecode_and_no_version_of_a_framework(monkeypatch):
    run_config = RunConfig.from_values({})
    before = run_config.portable_code_hash(), run_config.code_hash()
    monkeypatch.setattr(hashing, "bytecode", lambda code: "of another Python")
    monkeypatch.setattr(libraries, "version_of", lambda package: "0")
    assert run_config.portable_code_hash() == before[0]
    assert run_config.code_hash() != before[1]


def test_an_installed_package_counts_by_version_unless_it_is_the_users(load, tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    (record := site / "helper-1.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(site)

    def hash_with(version, number, **options):
        libraries.version_of.cache_clear()
        (record / "METADATA").write_text(f"Name: helper\nVersion: {version}\n")
        return code_hash(load(f"def it(): return {number}", "helper", site).it, **options)

    assert hash_with(1, 1) == hash_with(1, 2) != hash_with(2, 2)
    assert hash_with(1, 1, own=["helper"]) != hash_with(1, 2, own=["helper"])
    (record / "direct_url.json").write_text('{"url": "file:///mine", "dir_info": {}}')
    assert hash_with(1, 1) != hash_with(1, 2)


def test_the_hash_is_the_same_in_another_process_and_after_a_run(load, tmp_path):
    programs = [text_of(program, 1) + "every.append(it)\n" for program in PROGRAMS.values()]
    script = "every = []\n" + "".join(programs)
    script += """
from unskew.runs.code.hashing import code_hash
from unskew.runs.run_config import RunConfig
def hashes():
    dfl = RunConfig.from_values({})
    return [code_hash(every), code_hash(every, portable=True), dfl.code_hash(), dfl.method_hash()]
"""
    module = load(script)
    train(tmp_path / "run", images(), backbone="tiny", rounds=1)
    (scans := tmp_path / "scans/a/x").mkdir(parents=True)
    tifffile.imwrite(scans / "0.tif", np.arange(64, dtype=">u2").reshape(8, 8) * 999)
    load_federation(tmp_path / "scans", DataSettings())
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "mine.py").write_text(script)
    command = [sys.executable, "-c", "import mine; print(mine.hashes())"]
    printed = subprocess.run(command, cwd=elsewhere, capture_output=True, text=True)
    assert printed.stdout.strip() == str(module.hashes()), printed.stderr


@pytest.mark.parametrize("name", ["resnet10t", "levit_128s", "test_vit", "test_efficientnet"])
def test_a_timm_model_can_be_told_from_others(name):
    def hash_with(seed):
        torch.manual_seed(seed)
        return code_hash(timm.create_model(name, num_classes=0))

    assert hash_with(0) == hash_with(0) != hash_with(1)


def test_unskews_own_engine_counts(monkeypatch):
    run_config = RunConfig.from_values({"method": "fedavg"})
    before = run_config.code_hash(), run_config.portable_code_hash()
    monkeypatch.setattr(selection.choose, "__code__", (lambda: None).__code__)
    assert not {run_config.code_hash(), run_config.portable_code_hash()} & set(before)


@pytest.mark.parametrize(
    "program",
    [
        "numbers = (n for n in range(3))\ndef it(): return next(numbers)",
        "def it(name): return globals()[name]",
        "import importlib\ndef it(name): return importlib.import_module(name)",
    ],
)
def test_what_cannot_be_compared_is_never_taken_for_the_same(load, program):
    with pytest.raises(Opaque, match=r"mine\.it depends on"):
        code_hash(load(program).it)
    run_config = RunConfig.from_values({"backbone": "mine:it"})
    with pytest.warns(unskew.UnskewWarning, match="not reused"):
        assert run_config.code_hash() != run_config.code_hash()
    with pytest.raises(unskew.InputError, match=r"between machines, since mine\.it depends on"):
        run_config.portable_code_hash()
    assert not run_config.same_code_as({"format": 2, "code": run_config.method_hash()})


CELL = """
import unskew
class Mine(unskew.Method):
    def phases(self, round, message):
        return [unskew.Phase("train", lambda model, b: {TERM: b.cross_entropy(model(b.x))})]
"""


def test_compare_reuses_a_notebooks_class_until_it_changes(tmp_path, monkeypatch):
    notebook = ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)

    def run_with(term):
        exec(f"TERM = {term!r}{CELL}", vars(notebook))
        done = unskew.compare(vectors(), out=tmp_path, methods=[notebook.Mine], seeds=1, **QUICK)
        return tmp_path / done.summary["runs"][0]["run"]

    assert run_with("old") == run_with("old")
    assert list(unskew.load(run_with("new")).history[0]["losses"]) == ["train/new"]


def test_a_function_patched_into_a_library_counts(monkeypatch):
    def activate(x):
        return torch.nn.functional.mish(x)

    hashes = {code_hash(activate)}
    for patch in (lambda x: x, lambda x: -x):
        monkeypatch.setattr(torch.nn.functional, "mish", patch)
        hashes.add(code_hash(activate))
    assert len(hashes) == 3


@pytest.mark.filterwarnings("error::unskew.UnskewWarning")
@pytest.mark.parametrize("method", METHODS)
def test_unskews_own_code_can_always_be_compared(method):
    run_config = RunConfig.from_values({"method": method})
    assert run_config.code_hash() == run_config.code_hash()
