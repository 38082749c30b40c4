"""Real sites with tables agree on scale and categories from sums."""

from dataclasses import replace

import pytest
from deploy.consortium import OPEN, SETTINGS, Consortium, assert_equal, weights
from patients import table

import unskew
from unskew.deploy.site.consent import Consent

SHARING = replace(OPEN, others=("moments",))
MACHINE = {"executor": "clients", "threads": 1, "workers": 1, "device": "cpu"}


class Clinics(Consortium):
    def __init__(self, root, frame, consent=SHARING, **settings):
        root.mkdir(exist_ok=True)
        files = {name: root / f"{name}.csv" for name in frame.client.unique()}
        for name, rows in frame.groupby("client"):
            rows.dropna(axis=1, how="all").drop(columns="client").to_csv(files[name], index=False)
        super().__init__(root / "real", files, consent, **settings)


@pytest.mark.filterwarnings("ignore:.*has no values of")
@pytest.mark.parametrize(
    ("label", "settings"),
    [
        ("label", {"preset": "quick"}),
        ("stay", {"preset": "quick", "task": "regression"}),
        ("findings", {"preset": "quick", "task": "multi-label"}),
        ("stay", {"method": "fedavg", "task": "regression"}),
    ],
    ids=str,
)
def test_weights_equal_the_simulators(tmp_path, label, settings):
    frame = table(label)
    frame.loc[frame.client == "b", "platelets"] = None
    sites = Clinics(tmp_path, frame, SHARING if "preset" in settings else OPEN, **settings)
    sites.run()
    run = unskew.train(frame, out=tmp_path / "run", **SETTINGS | MACHINE | settings)
    assert_equal(sites.weights(), weights(run.path, [run.path]))


def test_sums_need_consent_and_name_no_rare_category(tmp_path):
    frame = table()
    frame.loc[:3, "pain"] = "after the crash of flight 12"
    with pytest.raises(unskew.InputError, match="--share statistics"):
        Clinics(tmp_path / "refusing", frame, Consent(others=("moments",)), preset="quick")
    with pytest.warns(unskew.UnskewWarning, match="flight"):
        sites = Clinics(tmp_path, frame, replace(SHARING, min_count=5), preset="quick")
        sites.run()
    sent = (sites.root / "a.jsonl").read_text()
    assert "severe" in sent and "flight" not in sent
