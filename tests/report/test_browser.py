"""The report in a real browser."""

import shutil

import pytest

import unskew

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(params=["comparison", "run"])
def folder(request, comparison, tmp_path):
    if request.param == "comparison":
        return comparison.path
    run = next(comparison.path.glob("runs/dfl/*"))
    return unskew.report(shutil.copytree(run, tmp_path / "run")).path.parent


@pytest.mark.system
@pytest.mark.parametrize("width", [1280, 360])
def test_it_opens_offline_without_errors_and_names_are_text(folder, awkward_names, width):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "This test needs chromium on PATH."
    url, troubles, requests = (folder / "report.html").as_uri(), [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_page(viewport={"width": width, "height": 800})
        for event in ("console", "pageerror", "requestfailed"):
            page.on(event, lambda what: troubles.append(what))
        page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)

        assert set(awkward_names) <= set(page.locator("tbody th").all_inner_texts())
        drawn = page.evaluate("[...document.images].map(image => image.naturalWidth > 0)")
        assert len(drawn) > 20
        assert all(drawn)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert troubles == []
    assert [each for each in requests if not each.startswith("data:")] == [url]
