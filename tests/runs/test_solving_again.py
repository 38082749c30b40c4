"""`init` of a run that is the closed form."""

import pytest
import timm
from patients import table
from toy import images

import unskew
from unskew.runs.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")
QUIET = {"workers": 1, "device": "cpu", "diagnostics": False}


@pytest.mark.parametrize("kind", ["table", "images"])
def test_it_is_solved_again_with_the_same_settings(kind, tmp_path, monkeypatch):
    create = timm.create_model

    def offline(name, pretrained=False, **options):
        return create(name, False, **options)

    monkeypatch.setattr(timm, "create_model", offline)
    data, own = table(), {"metric": "accuracy"}
    if kind == "images":
        data, own = images((20, 20), 32), {"image_size": 32}
    first = unskew.train(data, out=tmp_path / "a", **own, **QUIET)
    second = unskew.train(data, out=tmp_path / "b", init=str(first.path), **QUIET)
    before, after = (RunFolder(run.path).read_config() for run in (first, second))
    changed = {key for key in before | after if before.get(key) != after.get(key)}
    assert changed <= {"init", "preset"}
    assert second.results["clients"] == first.results["clients"]
    with pytest.raises(unskew.InputError, match=r"solved in closed form.*leave out --init"):
        unskew.train(data, out=tmp_path / "c", init=str(first.path), rounds=1, **QUIET)
