import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from tests.batches import copy_user_code, user
from tests.servers import Server, eventually

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium on PATH")

TOKEN = "open-sesame"
MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
OFFLINE = "gpu quic background-networking component-update sync"
GATED = """
import pathlib, time
from dataservice.config.context import progress

class Gated(list):
    def __init__(self, gate):
        while pathlib.Path(gate).exists():
            progress("<b>counting", 3, 8)
            time.sleep(0.05)
        super().__init__(range(8))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    copy_user_code(folder)
    (folder / "gated.py").write_text(GATED)
    (pets := folder / "pets" / MARKUP).mkdir(parents=True)
    Image.new("RGB", (40, 30), "red").save(pets / f"a{MARKUP}.png")
    (pets / f"b{MARKUP}.png").write_text("not a picture")
    datasets = {
        "shapes": {"type": "Demo", "args": {"length": 100_000}},
        "pets": {"type": "ImageFolder", "args": {"root": "pets"}},
        "notes": user("Structured", length=4),
        "gated": {"type": "gated.Gated", "args": {"gate": folder / "gate"}},
    }
    loaders = {
        "train": {"dataset": "shapes", "batch_size": 16, "shuffle": True, "transforms": ["RandomHorizontalFlip"]},
        "pets-train": {"dataset": "pets", "batch_size": 2, "on_error": "skip"},
    }
    with Server(folder, {"datasets": datasets, "loaders": loaders}, token=TOKEN) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    flags = ["--no-first-run", *(f"--disable-{name}" for name in OFFLINE.split())]
    expect.set_options(timeout=30_000)
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def visitor(browser, site):
    """A tab that may raise no script error, break no policy, reach no other host and put no token in a URL."""
    page, faults, urls = browser.new_page(), [], []
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    page.close()
    assert not faults
    assert all(url.startswith((site.url, "data:")) and TOKEN not in url for url in urls)


@pytest.fixture
def page(visitor, site):
    visitor.add_init_script(f"sessionStorage.setItem('dataservice-token', '{TOKEN}')")
    visitor.goto(site.url)
    expect(visitor.locator("#grid .row")).to_have_count(12)
    return visitor


def test_the_page_asks_for_the_token_and_can_forget_it(visitor, site):
    policy = visitor.goto(site.url).headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    for token, expected in (("wrong", "That token is wrong"), (TOKEN, "100,000 samples, 10 classes")):
        visitor.get_by_label("Token").fill(token)
        visitor.keyboard.press("Enter")
        expect(visitor.get_by_text(expected)).to_be_visible()
    expect(visitor.locator("#pools")).to_contain_text(f"pid {site.worker_pids()[0]}")
    visitor.get_by_text("Forget token").click()
    expect(visitor.get_by_text("This server needs a token")).to_be_visible()


def test_the_grid_follows_its_controls_and_fits_a_phone(page, site):
    for label, value in (("Epoch", 2), ("World size", 4), ("Rank", 3)):
        page.get_by_label(label).fill(str(value))
    page.get_by_label("Next step").click()
    expect(page.locator("#caption")).to_contain_text("step 1 ")
    page.get_by_text("Show more rows").click()
    batch = site.get("/loaders/train/batches/1?epoch=2&rank=3&world_size=4", headers={"Accept": "application/json"})
    expect(page.locator("#grid .file")).to_have_text([f"#{n} generated picture {n}" for n in batch["indices"]])
    assert page.eval_on_selector_all("#grid img", "all => all.map(image => image.naturalWidth)") == [256] * 32

    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light

    page.get_by_label("Rank").fill("9")
    page.keyboard.press("Tab")
    expect(page.locator("#grid")).to_contain_text("rank=9 is not in a world_size of 4")


def test_markup_in_names_stays_text(page, site):
    assert site.request("PUT", "/datasets/<b>", json={"type": "Demo"}).status_code == 422
    page.get_by_label("Loader or dataset").select_option("pets-train")
    expect(page.locator("#grid .label")).to_have_text([MARKUP])
    expect(page.locator("#grid .file")).to_contain_text(f"a{MARKUP}.png")
    expect(page.locator("#failures")).to_contain_text(f"b{MARKUP}.png")
    expect(page.locator("#datasets")).to_contain_text(MARKUP)
    page.locator(".dataset", has_text="notes").get_by_text("Browse").click()
    expect(page.locator("#grid")).to_contain_text("<b>3</b> 猫")
    assert page.locator("b, img[src=x]").count() == 0


def test_streams_show_their_verdicts_and_the_lagging_rank(page, site):
    with site.client("train", rank=0, world_size=3) as ahead, site.client("train", rank=1, world_size=3) as behind:
        passes = iter(ahead), iter(behind)
        next(passes[1])
        for _ in range(1000):
            next(passes[0])
        expect(page.locator(".stream:has(.lagging)")).to_contain_text("rank 1 of 3")
        expect(page.locator(".stream")).to_contain_text(["not connected: rank 2"] * 2)
        expect(page.locator(".stream .verdict").first).not_to_be_empty()


def test_indexing_shows_its_progress(visitor, site):
    (gate := site.folder / "gate").touch()
    with ThreadPoolExecutor() as threads:
        try:
            threads.submit(site.request, "POST", "/datasets/gated/refresh")
            eventually(lambda: site.get("/datasets/gated")["progress"])
            visitor.add_init_script(f"sessionStorage.setItem('dataservice-token', '{TOKEN}')")
            visitor.goto(site.url)
            expect(visitor.locator(".dataset:has(progress[max='8'])")).to_contain_text("<b>counting: 3 of 8")
        finally:
            gate.unlink()


def test_the_api_page_sends_its_examples_with_the_token(visitor, site):
    visitor.goto(f"{site.url}/docs")
    visitor.get_by_label("Token").fill(TOKEN)
    operation = visitor.locator(".operation", has_text="/samplers/preview")
    operation.locator("summary").first.click()
    expect(operation).to_contain_text("is_shuffled")
    operation.get_by_role("button").click()
    expect(operation.locator(".reply")).to_contain_text('"steps": 10')
    routes = sum(map(len, site.get("/openapi.json")["paths"].values()))
    expect(visitor.locator(".operation")).to_have_count(routes)
