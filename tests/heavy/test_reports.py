"""Every kind of report in a real browser."""

import shutil

import pytest
import report_examples

import loadmaster as lm

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")

SCREENS = {"desktop": (1280, "light"), "phone": (320, "dark")}
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
# What sticks out of the window, unless it is in a box that scrolls by itself.
STICKING_OUT = """[...document.querySelectorAll("main *:not(.scroll *, pre *, svg svg, path)")]
    .filter(each => { const box = each.getBoundingClientRect(); return box.left < 0 || box.right > innerWidth })
    .map(each => each.outerHTML.slice(0, 100))"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture(scope="module")
def pages(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    for name, result in report_examples.results(folder).items():
        lm.report(result, folder / f"{name}.html")
    return folder


@pytest.fixture(scope="module", params=SCREENS)
def screen(browser, request):
    width, scheme = SCREENS[request.param]
    with browser.new_context(viewport={"width": width, "height": 800}, color_scheme=scheme, offline=True) as context:
        yield context


@pytest.mark.parametrize("name", report_examples.makers(None))
def test_it_loads_quietly_and_fits_the_window(screen, pages, name):
    address, complaints, requests = (pages / f"{name}.html").as_uri(), [], []
    with screen.new_page() as page:
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(str(complaint)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.evaluate(STICKING_OUT) == []
        assert page.locator(".answer").is_visible()
    assert (complaints, requests) == ([], [address])


@pytest.mark.parametrize("name", ["named-stages", "named-sweep"])
def test_names_are_shown_as_text(screen, pages, name):
    with screen.new_page() as page:
        page.goto((pages / f"{name}.html").as_uri())
        assert page.locator("script, img").count() == 0
        assert all(text in page.inner_text("main") for text in report_examples.NAMES)


def test_it_follows_the_scheme_but_prints_on_white(screen, pages):
    colours = []
    with screen.new_page() as page:
        page.goto((pages / "training.html").as_uri())
        for media, scheme in (("screen", "light"), ("screen", "dark"), ("print", "dark")):
            page.emulate_media(media=media, color_scheme=scheme)
            colours.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert [colour == "rgb(255, 255, 255)" for colour in colours] == [True, False, True]
