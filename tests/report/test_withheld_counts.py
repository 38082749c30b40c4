"""A coordinator's results never look better for the small counts that sites withhold."""

import numpy as np
import pytest

import unskew

pytestmark = pytest.mark.filterwarnings("ignore::unskew.UnskewWarning")


def site(*tested, missed=0):
    """The classes lie far apart, but for `missed` test examples of the second."""
    rng = np.random.default_rng(0)

    def examples(*counts):
        y = np.repeat([0, 1], counts)
        return rng.normal(size=(len(y), 4)) + 6 * y[:, None], y

    x, y = examples(*tested)
    x[len(y) - missed :] -= 6
    return {"train": examples(50, 50), "test": (x, y)}


@pytest.fixture
def coordinate(tmp_path, monkeypatch):
    monkeypatch.setattr("unskew.reporting.output.render", lambda *_: {"svg": b""})

    def run(**data):
        kits = unskew.deploy.init(tmp_path / "study", sites=list(data), transport="files")
        for _ in range(3):
            for kit in kits.values():
                unskew.deploy.take_part(kit, data, share=["moments"], mailbox=tmp_path / "box")
            progress = unskew.deploy.coordinate(tmp_path / "study", mailbox=tmp_path / "box")
        return progress.runs[0].results, unskew.report(progress.path).numbers

    return run


def test_a_matrix_that_lost_its_errors_is_not_used_and_nor_are_the_flawless_ones(coordinate):
    results, numbers = coordinate(a=site(20, 20), b=site(20, 20), c=site(20, 20, missed=4))
    matrices = [scores["confusion"] for scores in results["clients"].values()]
    assert matrices == [[[20, 0], [0, 20]], [[20, 0], [0, 20]], None]
    assert numbers["methods"]["dfl-linear"]["confusion"] is None
    assert numbers["sites"]["c"]["score"] == 0.9
    assert numbers["warnings"] == []


def test_whole_matrices_are_pooled(coordinate):
    _, numbers = coordinate(a=site(20, 20), b=site(20, 20, missed=10))
    cells = numbers["methods"]["dfl-linear"]["confusion"]["cells"]
    assert [cell["share"] for cell in cells] == [1, 0.25, 0.75]


def test_a_withheld_class_is_neither_called_absent_nor_taken_for_a_large_one(coordinate):
    _, numbers = coordinate(few=site(20, 2), none=site(20, 0), many=site(20, 20))
    assert numbers["sites"]["few"]["score"] is None
    said = " ".join(numbers["warnings"])
    assert "none is tested on one class" in said and "few is tested" not in said
