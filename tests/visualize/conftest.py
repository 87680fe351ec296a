import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests import stored
from text_env_visualize.page.report import report

# An element is in view if the window shows its centre, and nothing is drawn over it.
IS_IN_VIEW = """element => {
  const { x, y, width, height } = element.getClientRects()[0];
  return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}"""


def in_view(page, selector):
    return page.locator(selector).first.evaluate(IS_IN_VIEW)


@pytest.fixture
def run(tmp_path):
    return stored.finished(tmp_path / "run")


@pytest.fixture(scope="module")
def chromium():
    programs = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    if not (program := next(programs, None)):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program).new_context(offline=True, has_touch=True)


@pytest.fixture
def open_file(chromium):
    """Open a report offline. The test fails if the page throws, logs to the console or makes a request."""
    errors, pages = [], []

    def open_page(file, address="", width=1280):
        pages.append(page := chromium.new_page())
        page.set_default_timeout(10_000)
        page.set_viewport_size({"width": width, "height": 720})
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: request.url == file.as_uri() or errors.append(request.url))
        page.goto(file.as_uri() + address)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert errors == []


@pytest.fixture
def page_of(open_file, tmp_path):
    def open_report(*runs, address="", width=1280, **options):
        (file := tmp_path / "report.html").write_text(report(runs, **options), encoding="utf-8")
        return open_file(file, address, width)

    return open_report
