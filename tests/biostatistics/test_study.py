"""A regression by files."""

import json

import numpy as np
import pandas as pd
import pytest
from biostatistics.cohorts import OUTCOMES, patients, regress
from scipy.stats import kstest

import unskew
from unskew import deploy
from unskew.biostatistics import findings
from unskew.deploy.protocol.wire import Packet
from unskew.deploy.regression.site import Member

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")
ROWS = patients()


class Study:
    def __init__(self, root, formula, rows=ROWS, **options):
        self.root, self.rows, self.folder = root, rows, root / "study"
        sites = sorted(set(rows["client"]))
        self.kits = deploy.init(
            self.folder, sites=sites, transport="files", formula=formula, **options
        )

    def site(self, name, **options):
        usual = {"share": ["statistics"], "mailbox": self.root / "post", "ledger": self.root / name}
        return deploy.take_part(self.kits[name], self.rows, **usual | options)

    def run(self, **options):
        """The results, and the number of files that each site sent."""
        for trips in range(1, 20):
            for name in self.kits:
                self.site(name, **options)
            if found := deploy.coordinate(self.folder, mailbox=self.root / "post").regression:
                return found, trips
        raise AssertionError


@pytest.mark.parametrize("sites", ["abc", "ab"])
@pytest.mark.parametrize("family", OUTCOMES)
def test_three_exchanges_come_within_a_twentieth_of_a_standard_error(tmp_path, family, sites):
    rows, formula = patients(sites=sites), f"{OUTCOMES[family]} ~ age * sex + stage"
    study = Study(tmp_path, formula, rows, family=family)
    found, trips = study.run()
    exact = regress(tmp_path / "pooled", rows, formula, family=family)
    ours, theirs = found.coefficients, exact.coefficients
    off = ((ours["estimate"] - theirs["estimate"]) / theirs["std_error"]).abs().max()
    assert trips == found.results["exchanges"] == 3
    assert off / 2 <= found.results["distance"] + 1e-8 < 0.05
    np.testing.assert_allclose(ours["std_error"], theirs["std_error"], 0.01)
    assert found.results["table"] == exact.results["table"]
    assert study.site("a").regression.results == found.results
    assert deploy.coordinate(study.folder, mailbox=tmp_path / "post").regression == found


def test_a_spline_gets_knots_that_repeat_it_on_pooled_rows(tmp_path):
    found, _ = Study(tmp_path, "ill ~ sex + ns(age, df=3)").run()
    knots, boundary = (tuple(found.results[key]["ns(age)"]) for key in ("knots", "boundaries"))
    np.testing.assert_allclose(knots, ROWS["age"].quantile([1 / 3, 2 / 3]), atol=0.5)
    formula = f"ill ~ sex + ns(age, knots=c{knots}, Boundary.knots=c{boundary})"
    exact = regress(tmp_path / "pooled", ROWS, formula).coefficients
    assert ((found.coefficients - exact)["estimate"].abs() < 0.05 * exact["std_error"]).all()


def test_what_leaves_holds_no_patient(tmp_path, monkeypatch):
    rows, sent, answer = ROWS.copy(), [], Member.answer
    rows.loc[0, ["age", "time", "died"]] = 107.31, 0.0137, 1
    rows.loc[rows.index[(rows["client"] == "a") & (rows["stage"] == "I")][2:], "stage"] = "II"

    def overheard(member, content):
        sent.append((member.kit.name, Packet.decode(encoded := answer(member, content))))
        return encoded

    monkeypatch.setattr(Member, "answer", overheard)
    Study(tmp_path, "Surv(time, died) ~ age + stage", rows).run()
    own = [packet for name, packet in sent if name == "a"]
    words = json.dumps([packet.body for packet in own])
    assert not [text for text in ("107.3", "0.0137", '"I"', "[i]") if text in words]
    masked = np.concatenate([value.ravel() for packet in own for value in packet.tensors.values()])
    # The masks come from new keys, so this fails by chance once in a billion times.
    assert kstest(np.abs(masked / 2.0**63), "uniform").pvalue > 1e-9


@pytest.mark.parametrize(
    ("sites", "rows", "complaint"),
    [
        ("abc", [0, 3], "stage is IV for fewer than 5"),
        ("ab", [0, 2, *range(1, 60, 2)], "singles out"),
    ],
)
def test_a_site_sends_no_sum_that_rests_on_a_few(tmp_path, sites, rows, complaint):
    data = patients(sites=sites)
    data.loc[rows, "stage"] = "IV"
    with pytest.raises(unskew.InputError, match=complaint):
        Study(tmp_path, "level ~ stage", data).run()


def test_a_site_that_corrects_its_table_repeats_its_command(tmp_path):
    wrong = ROWS.assign(sex=ROWS["sex"].where(ROWS["client"] != "a", ROWS["sex"].str[0]))
    study = Study(tmp_path, "ill ~ age + sex", wrong)
    with pytest.raises(unskew.InputError, match="sex at a is f, m"):
        study.run()
    study.rows = ROWS
    assert study.run()[1] == 3


def test_sums_are_not_sent_again_for_one_more_patient(tmp_path):
    study = Study(tmp_path, "ill ~ age")
    study.run()
    study.rows = pd.concat([ROWS, patients(1, 5, "a")])
    deploy.coordinate(study.folder, mailbox=tmp_path / "post", overwrite=True)
    with pytest.raises(unskew.InputError, match="only 1 of its patients"):
        study.site("a")


def test_a_site_must_consent_and_can_see_what_it_would_send(tmp_path):
    study = Study(tmp_path, "ill ~ age + stage")
    with pytest.raises(unskew.InputError, match="--share statistics"):
        study.site("a", share=[])
    assert "how many rows have I, II, III" in study.site("a", dry_run=True).remaining
    page = deploy.review(study.kits["a"], ROWS, share=["statistics"], ledger=tmp_path / "a").path
    assert "200 rows of 200 patients" in page.read_text()
    assert not list(tmp_path.glob("post/*"))


def test_the_total_counts_no_few_events_and_still_gives_the_curve(tmp_path, monkeypatch):
    totals, curve_of = [], findings.curve_of
    monkeypatch.setattr(findings, "curve_of", lambda c, *r: totals.append(c) or curve_of(c, *r))
    formula = "Surv(time, died) ~ age"
    ours = np.array(Study(tmp_path, formula).run()[0].results["curves"]["study"])
    assert totals[0][0].any() and not (totals[0][0].round(6) % 5).any()
    exact = np.array(regress(tmp_path / "pooled", ROWS, formula).results["curves"]["study"])
    np.testing.assert_allclose(ours[:, 1], exact[: len(ours), 1], atol=0.03)
