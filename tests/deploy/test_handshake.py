import pandas as pd
import pytest
from deploy.consortium import SETTINGS, Consortium
from toy import vectors

from unskew.deploy.study.settings import draft, read_study
from unskew.errors import InputError, UnskewError


@pytest.fixture
def sites(tmp_path):
    return Consortium(tmp_path)


def test_a_differing_setting_is_named_with_its_site(sites):
    sites.sites["b"] = sites.start(
        "b", sites.read(SETTINGS | {"methods": {"dfl": {"personal_rounds": 7}}})
    )
    with pytest.raises(
        InputError, match=r"Site 'b'.*methods.dfl.personal_rounds is 7 at the site and None"
    ):
        sites.run(quorum=2)
    assert not (sites.out / "run.json").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": "0.0.1"}, "version of unskew is '0.0.1' at the site"),
        ({"site": "a"}, "name of the site is 'a' at the site and 'c' at the coordinator"),
        ({"code": "edited"}, "the code of the method"),
    ],
)
def test_other_differences_are_named(sites, change, message):
    sites.sites["c"].terms = sites.sites["c"].terms.model_copy(update=change)
    with pytest.raises(InputError, match=f"Site 'c'.*{message}"):
        sites.run()


def test_differing_classes_are_named(sites):
    x, y = sites.data["a"]
    sites.sites["a"] = sites.start("a", data=(x, y + (y == 2)))
    with pytest.raises(InputError, match="site 'a' also has 3 and lacks 2"):
        sites.run()
    with pytest.raises(InputError, match=r"site 'a' also has 3\."):
        sites.run(classes=["0", "1", "2"])


def test_a_differing_input_shape_is_named(sites):
    sites.sites["a"] = sites.start("a", data=vectors(features=5)["a"])
    with pytest.raises(InputError, match=r"Site 'a' has vectors of shape \(5,\).*\(6,\)"):
        sites.run()


def test_columns_in_another_order_are_named(tmp_path):
    names = {"a": "uvwxyz", "b": "uvwxzy", "c": "uvwxyz"}
    data = {
        site: (pd.DataFrame(x, columns=list(names[site])), y)
        for site, (x, y) in vectors([60] * 3).items()
    }
    with pytest.raises(InputError, match=r"Site 'b' has the columns \(u, v, w, x, z, y\)"):
        Consortium(tmp_path, data).run()


def test_a_missing_site_is_named(sites):
    sites.offline = {"b"}
    with pytest.raises(UnskewError, match="Site 'b' did not answer"):
        sites.run(timeout=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "pooled"}, "one place"),
        ({"hold_out": "a"}, "hold out"),
        ({"init": "earlier"}, "earlier run"),
        ({"executor": "stacked"}, "alone"),
    ],
)
def test_what_only_a_simulation_can_do_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        draft(settings)


@pytest.mark.parametrize(
    "text",
    [
        'method = "planted:Code"',
        'backbone = "planted:Code"',
        '[methods.dfl]\nmethod = "planted:Code"',
        '[methods.dfl]\nbackbone = "planted:Code"',
    ],
)
def test_a_kits_settings_import_no_code(tmp_path, monkeypatch, text):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    (tmp_path / "settings.toml").write_text(f"edition = 2\n{text}")
    with pytest.raises(InputError):
        read_study(tmp_path / "settings.toml", {})


def test_a_quorum_must_leave_a_site_to_train(tmp_path):
    with pytest.raises(InputError, match="clients_per_round must be between 2 and 3"):
        Consortium(tmp_path, clients_per_round=1).run(quorum=2)
