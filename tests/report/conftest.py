import warnings

import pytest
from toy import QUICK, images

import unskew


@pytest.fixture
def no_automatic_report(monkeypatch):
    """Drawing takes seconds, which tests of the stored numbers do not need."""
    for module in ("research.comparison", "workflows.train"):
        monkeypatch.setattr(f"unskew.{module}.leave_report", lambda folder: None)


@pytest.fixture(autouse=True)
def failed_diagnostics_fail_the_test():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* failed, which does not affect")
        yield


@pytest.fixture(scope="session")
def awkward_names():
    return ["$x_1$", "<script>alert(1)</script>", "_a|b"]


@pytest.fixture(scope="session")
def comparison(tmp_path_factory, awkward_names):
    """On a user's own images, which they asked to see."""
    source = dict(zip(awkward_names, images(sizes=(90, 90, 90)).values(), strict=True))
    settings = QUICK | {"diagnostics": True, "show_images": True, "backbone": "tiny", "rounds": 2}
    settings |= {"metric": "accuracy"}
    out = tmp_path_factory.mktemp("comparison")
    return unskew.compare(source, out=out, methods=["local", "fedavg", "dfl"], seeds=1, **settings)
