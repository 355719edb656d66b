"""Helpers that open a study's report.html in Chromium, offline."""

from contextlib import contextmanager

LOCAL_SCHEMES = ("file:", "data:", "blob:")


@contextmanager
def open_report_page(browser, study_directory, width=1280, **options):
    """Yield the loaded page. Any console message, page error or network request fails the test."""
    context = browser.new_context(offline=True, viewport={"width": width, "height": 800}, **options)
    page, errors = context.new_page(), []
    page.set_default_timeout(15_000)
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", errors.append)
    page.on("request", lambda request: request.url.startswith(LOCAL_SCHEMES) or errors.append(request.url))
    page.goto((study_directory / "report.html").as_uri())
    yield page
    context.close()
    assert not errors, errors


def show_curves(page):
    page.click("nav >> text=Curves")
    page.wait_for_selector("#loss-chart .legendtext")


def read_table_rows(page, table_selector):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.locator(f"{table_selector} tbody tr").evaluate_all(script)
