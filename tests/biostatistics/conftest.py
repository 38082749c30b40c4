import pytest


@pytest.fixture(autouse=True)
def no_figures(monkeypatch, request):
    if "figures" not in request.node.name:
        monkeypatch.setattr("unskew.reporting.output.render", lambda *_: {"svg": b""})
