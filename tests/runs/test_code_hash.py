import importlib
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import timm
from torch import nn
from toy import QUICK, vectors

import unskew
from unskew.runs.code_hash import code_hash, own_source, source_hash
from unskew.runs.user_sources import Opaque, Sources

IMPORTS = "import functools, logging, os, numpy as np, torch, unskew\nfrom torch import nn\n"
IMPORTS += "N = int(os.environ['N'])\n"

# Each defines `it`, which depends on N in a way that its source does not show.
PROGRAMS = {
    "global": "def it(): return N",
    "nested": "def it(): return [lambda: x + N for x in {'a', 'b', 'c'}]",
    "default": "def it(a=N): return a",
    "keyword default": "def it(*, a=N): return a",
    "closure": "def make(a): return lambda: a\nit = make(N)",
    "two functions": "def f(): return 1\ndef g(): return 2\nit = (f, g)[N - 1]",
    "two lambdas": "it = (lambda: 1, lambda: 2)[N - 1]",
    "partial": "it = functools.partial(nn.Linear, 4, out_features=N)",
    "global set": "A = {'a', 'b', ('c', N), nn.ReLU}\ndef it(): return A",
    "library function": "f = [torch.sin, torch.cos][N - 1]\ndef it(x): return f(x)",
    "recursion": "def f(): return it() + N\ndef it(): return f()",
    "decorated": "@torch.no_grad()\ndef it(): return N",
    "cached": "@functools.cache\ndef f(): return N\ndef it(): return f()",
    "class attribute": "class it: a = N",
    "base": "class A:\n def __call__(self): return N\nclass it(A): pass",
    "property": "class it:\n @property\n def a(self): return N",
    "bound method": "class A:\n def f(self): return self.a\na = A(); a.a = N; it = a.f",
    "method": "class it(unskew.Method):\n class Options(unskew.Method.Options): a: int = 1\n"
    " personal_rounds = N",
    "array": "it = np.arange(5000.0); it[2500] = N",
    "logger": "log = logging.getLogger('a')\ndef it(): return log, N",
    "layer's attribute": "it = nn.Identity(); it.a = N",
    "weight": "it = nn.PReLU(init=N).bfloat16()",
    "hook": "it = nn.Identity(); it.register_forward_hook(lambda m, x, y: y * N)",
}
HELPED = [
    "import helper\ndef it(): return helper.f()",
    "from helper import f\ndef it(): return f()",
    "import helper\ndef it(name): return getattr(helper, name)",
    "def it():\n import helper\n return helper.f()",
    "def it():\n from helper import f as g\n return g()",
]


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes a module as if before this process began, and imports it anew."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(text, name="mine"):
        (tmp_path / f"{name}.py").write_text(text)
        os.utime(tmp_path / f"{name}.py", (1, 1))
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield load
    for name in ("mine", "helper"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("kind", PROGRAMS)
def test_the_hash_follows_the_values_that_code_reads(load, monkeypatch, kind):
    def hash_with(number):
        monkeypatch.setenv("N", str(number))
        return code_hash(load(IMPORTS + PROGRAMS[kind]).it)

    assert hash_with(1) == hash_with(1) != hash_with(2)


@pytest.mark.parametrize("hash_of", [code_hash, source_hash])
@pytest.mark.parametrize("program", HELPED)
def test_a_helper_module_counts_however_it_is_imported(load, program, hash_of):
    def hash_with(number):
        load(f"def g(): return {number}\ndef f(): return g()", "helper")
        return hash_of(load(program).it)

    assert hash_with(1) == hash_with(1) != hash_with(2)


def test_a_value_set_on_a_helper_module_counts(load):
    helper = load("RATE = 1", "helper")
    it = load("import helper\ndef it(): return helper.RATE").it
    before, helper.RATE = code_hash(it), 2
    assert code_hash(it) != before


def test_line_ends_do_not_part_two_machines(load):
    assert source_hash(load("def it():\n return 1\n").it) == source_hash(
        load("def it():\r\n return 1\r\n").it
    )


def test_a_file_that_was_edited_after_the_import_is_never_trusted(load, tmp_path):
    it = load("def it(): return 1").it
    (tmp_path / "mine.py").write_text("def it(): return 2")
    with pytest.raises(Opaque, match=r"mine\.py has changed"):
        code_hash(it)


def test_what_cannot_be_pickled_is_never_trusted(load):
    with pytest.raises(Opaque, match="cannot be compared"):
        code_hash(load("steps = (n for n in range(3))\ndef it(): return next(steps)").it)


def test_the_hash_is_the_same_in_another_process(load, tmp_path, monkeypatch):
    monkeypatch.setenv("N", "1")
    text = (
        IMPORTS + PROGRAMS["global set"] + "\n" + PROGRAMS["method"].replace("class it", "class M")
    )
    mine = load(text)
    script = "import mine, unskew.runs.code_hash as h; print(h.code_hash(mine.it, mine.M))"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.strip() == code_hash(mine.it, mine.M)


@pytest.mark.parametrize("name", ["resnet18", "test_vit", "test_efficientnet"])
def test_a_timm_model_can_be_told_from_others(name):
    first, second = timm.create_model(name), timm.create_model(name)
    assert code_hash(first) != code_hash(second)
    second.load_state_dict(first.state_dict())
    assert code_hash(first) == code_hash(second)


def test_all_of_unskew_counts():
    folders = [p.name for p in Path(unskew.__file__).parent.iterdir() if any(p.glob("*.py"))]
    assert len({own_source(), *map(own_source, folders)}) == len(folders) + 1


def test_compare_reuses_a_method_from_a_file_and_never_a_notebooks(load, tmp_path, monkeypatch):
    def folders(method):
        out = tmp_path / "out"
        unskew.compare(vectors(), out=out, methods=[method], seeds=1, **QUICK)
        return len(list(out.glob("runs/*/*")))

    text = "import unskew\nclass It(unskew.Method): pass"
    assert [folders(load(text).It), folders(load(text).It)] == [1, 1]
    assert folders(load(text + "\nRATE = 2").It) == 2

    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
    exec(text, vars(notebook))
    with pytest.warns(unskew.UnskewWarning, match="no source file"):
        assert [folders(notebook.It), folders(notebook.It)] == [3, 4]


def test_an_installed_method_counts_with_its_package_wherever_it_lies(tmp_path, monkeypatch):
    def hashes(place, number):
        (package := tmp_path / str(number) / place / "pkg").mkdir(parents=True)
        texts = {"__init__": "", "m": "from . import h\ndef it(): return h.f()"}
        for name, text in (texts | {"h": f"def f(): return {number}"}).items():
            (package / f"{name}.py").write_text(text)
            os.utime(package / f"{name}.py", (1, 1))
        with monkeypatch.context() as patch:
            patch.syspath_prepend(package.parent)
            it = importlib.import_module("pkg.m").it
            found = code_hash(it), source_hash(it)
        for name in ("pkg", "pkg.m", "pkg.h"):
            del sys.modules[name]
        return found

    first, edited = hashes("site-packages", 1), hashes("site-packages", 2)
    assert first[0] != edited[0] and first[1] != edited[1]
    assert hashes("checkout", 1) == first


def test_sites_need_not_have_the_same_pytorch(load):
    text = "from torch import nn\nclass It(nn.Module): pass"
    sources = Sources({"mine"})
    for base in load(text).It.__mro__:
        sources.add(base.__module__)
    assert [file.name for file in sources.files] == ["mine.py"]


def test_a_networks_layers_count_between_machines():
    first, second = (nn.Sequential(nn.Linear(2, 2), last()) for last in (nn.ReLU, nn.Tanh))
    assert source_hash(first) != source_hash(second)


@pytest.mark.parametrize("unused", ["raise SystemExit", "this is not Python ("])
def test_hashing_runs_no_code(load, tmp_path, unused):
    (helper := tmp_path / "helper.py").write_text(unused)
    os.utime(helper, (1, 1))
    it = load("def it(): return 1\nif __name__ == '__main__':\n from helper import draw").it
    assert code_hash(it) == code_hash(it)
    assert "helper" not in sys.modules
