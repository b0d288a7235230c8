"""The report's data, and the page in a browser."""

import base64
import io
import shutil

import numpy as np
import pytest
import torch
from cluster_cases import MARKUP, assigned, page_data, pattern, planted, table, write_images
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier

from equipart.clusters import cluster
from equipart.clusters.folder.tables import read_names
from equipart.clusters.report import html, pictures
from equipart.clusters.report.map_layout import lay_out

pytestmark = pytest.mark.slow


def test_the_report_shows_the_right_images(awkward):
    photos, out = awkward
    data, rows = page_data(out), table(out / "clusters.csv")
    ids = data["items"]["id"]
    assert [entry["size"] for entry in data["clusters"]] == [71, 31, 20]
    best = sorted((row for row in rows if row["cluster"] == "0"), key=lambda row: -float(row["score"]))
    typical, borderline = ([ids[item] for item in data["clusters"][0][kind]] for kind in ("typical", "borderline"))
    assert set(typical) == {row["id"] for row in best[:36]}
    assert borderline[0] == ids[data["outliers"][0]] == "kind0/odd.png"
    copies = {"kind1/3.png", f"kind1/{MARKUP}.png"}
    assert [{ids[item] for item in group["items"]} for group in data["duplicates"]] == [copies]
    assert {row["id"] for row in table(out / "duplicates.csv")} == copies
    assert {(data["classes"][label], *rest) for label, *rest in data["confusion"]} == {
        ("kind0", 0, 71),
        ("kind1", 1, 31),
        (MARKUP, 2, 20),
    }

    side, sheet = data["pictures"]["side"], Image.open(io.BytesIO(base64.b64decode(data["pictures"]["sheets"][0])))
    for item, name in enumerate(ids):
        top, left = (side * place for place in divmod(item, data["pictures"]["columns"]))
        tile = np.asarray(sheet.crop((left, top, left + side, top + side)).resize((16, 16)), float)
        assert np.abs(tile - Image.open(photos / name)).mean() < 12


def test_the_map_keeps_groups_together():
    rows, groups = planted([40] * 20, noise=0.08)
    points = lay_out(torch.tensor(rows)).numpy()
    assert KNeighborsClassifier(3).fit(points[::2], groups[::2]).score(points[1::2], groups[1::2]) > 0.95


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a report offline. Any error, alert or request for another file than a picture fails the test."""
    page = browser.new_page(offline=True, reduced_motion="reduce")
    page.set_default_timeout(120_000)
    faults = []

    def check_request(sent):
        is_picture = sent.resource_type == "image" and sent.url.startswith(("blob:", "file:"))
        if not is_picture and not sent.is_navigation_request():
            faults.append(sent)

    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda fault: faults.append(fault))
    page.on("request", check_request)
    yield lambda folder: page.goto((folder / "report.html").as_uri()) and page
    page.close()
    assert not faults


def first_match(page, query):
    page.fill("#find", query)
    return page.locator("#files .file").first.inner_text().split()


def test_the_page_works_with_a_mouse_and_names_stay_text(awkward, visit):
    page = visit(awkward[1])
    assert page.locator(".card strong").all_inner_texts() == ["71", "31", "20"]
    for part in ("h1", "#cards", "#confusion", "#duplicates", "#skipped"):
        assert MARKUP in page.text_content(part)
    assert page.locator("b, img").count() == 0
    assert page.inner_text("#choice .chosen").split()[0] == "3"

    page.fill("#find", "KIND1")
    page.click(".card .title")
    assert page.locator("#detail figure").count() == 31
    page.click("#detail .close")
    before = page.evaluate("scrollY")
    page.keyboard.press("PageDown")
    page.wait_for_function("(before) => scrollY > before", arg=before)

    page.locator(".size").nth(1).click()
    page.click("#as-dots")
    assert page.inner_text("#selected").strip() == "1"
    _, x, y, _ = page.evaluate("drawMap(), targets.find(([item]) => items.id[item] === 'kind0/odd.png')")
    page.hover("#map", position={"x": x, "y": y})
    assert "cluster 0" in page.inner_text("#tip")
    page.click("#map", position={"x": x, "y": y})
    assert str(awkward[0] / "kind0/odd.png") in page.inner_text("#picture")


def test_tab_passes_through_the_whole_page_and_the_keys_work_on_the_way(awkward, visit):
    page = visit(awkward[1])
    stops = page.evaluate("""window.stops = [...document.querySelectorAll("a, button, input, select, [tabindex]")]
        .filter((element) => element.tabIndex >= 0 && element.checkVisibility() && !element.disabled);
        stops.map((element) => element.closest("section")?.id)""")
    assert {"clusters", "outliers", "duplicates"} <= set(stops)
    visited = []
    while len(stops) - 1 not in visited and len(visited) < len(stops) + 5:
        page.keyboard.press("Tab")
        visited.append(page.evaluate("stops.indexOf(document.activeElement)"))
    assert [stop for stop in visited if stop >= 0] == list(range(len(stops)))

    def press(start, *keys):
        page.locator(start).first.focus()
        for key in keys:
            page.keyboard.press(key)

    press(".size", "ArrowDown", "Enter")
    assert page.inner_text("#selected").strip() == "1"
    press("#map", "ArrowRight", "Enter")
    assert page.inner_text("#picture .chip") == "1"
    page.keyboard.press("Escape")
    press(".card", "Enter")
    press("#detail .figures-grid button", "Enter", "ArrowRight")
    assert page.inner_text("#picture h2") == page.locator("#detail figcaption .name").nth(1).inner_text()


@pytest.mark.usefixtures("quick")
def test_every_id_is_found_first_and_with_its_cluster(encoder, visit, tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "_RANDOM_PICTURES", 10)
    photos = tmp_path / "photos"
    photos.mkdir()
    names = [f"crop_{number}.png" for number in range(300)] + ["0002.png", "=sum.png", "CROP_7.png", "é ü.png"]
    for number, name in enumerate(names):
        Image.fromarray(pattern(number % 3, number)).save(photos / name)
    (photos / "crop_broken.png").touch()
    cluster(photos, 3, tmp_path / "out", encoder=encoder, method="kmeans")
    expected = assigned(tmp_path / "out/clusters.csv")
    assert len(page_data(tmp_path / "out")["items"]["id"]) < len(expected) == len(names)

    page = visit(tmp_path / "out")
    # Drawing the cards for each id would take most of the time.
    found = page.evaluate("""(ids) => ids.map((id) => {
        showFiles(findFiles(id), 1);
        return [".name", ".chip"].map((part) => document.querySelector(`#files ${part}`).textContent);
    })""", list(expected))  # fmt: skip
    assert found == [[name.removeprefix("./"), str(number)] for name, number in expected.items()]

    for query, name in [("crop_28", "crop_28.png"), ("0002", "0002.png"), (str(photos / "crop_5.png"), "crop_5.png")]:
        assert first_match(page, query) == [name, "cluster", str(expected[name])]
        assert page.locator(".card .chip").all_inner_texts() == [str(expected[name])]
    assert first_match(page, "broken") == ["crop_broken.png", "skipped:", "empty", "file"]
    assert "among all 305 names" in page.inner_text("#found")


def test_names_are_typed_merged_kept_and_saved(awkward, visit, tmp_path):
    page = visit(awkward[1])
    name = f'={MARKUP}, "é"'
    for index in (2, 1):
        page.locator(".card input").nth(index).fill(f" {name} ")
        page.keyboard.press("Enter")
    page.wait_for_function("() => groups.length === 2")
    page.reload()
    assert page.locator(".card strong").all_inner_texts() == ["71", "51"]
    assert page.locator("b, img").count() == 0

    with page.expect_download() as download:
        page.click("#save-names")
    download.value.save_as(tmp_path / download.value.suggested_filename)
    assert read_names(tmp_path) == {1: name, 2: name}
    assert "\n1,\"'=" in (tmp_path / "names.csv").read_text()


def test_pictures_open_whole_and_copies_can_be_judged(encoder, visit, tmp_path):
    photos = write_images(tmp_path / "a #1 photos", [20, 20])
    name = "a long name, 100% of which #must? be read.png"
    large = Image.fromarray(pattern(5, 0)).resize((300, 200), Image.Resampling.BICUBIC)
    large.save(photos / f"kind0/{name}")
    large.save(photos / "kind0/b.png", compress_level=0)
    for number in range(7):
        shutil.copy(photos / f"kind0/{name}", photos / f"kind1/copy{number}.png")
    cluster(photos, 3, tmp_path / "out", encoder=encoder)

    page = visit(tmp_path / "out")
    page.click("#duplicate-list .more")
    captions = page.locator("#detail figcaption").all_inner_texts()
    assert len(captions) == 9 and sum("exact copy A" in caption for caption in captions) == 8
    assert name in captions[0] and "300 × 200 pixels" in captions[0] and " kB" in captions[0]  # noqa: RUF001
    assert "300 × 200 pixels" in captions[1] and "similarity " in captions[1]  # noqa: RUF001
    page.locator("#detail figure").first.click()
    assert page.locator("#picture img").evaluate("(image) => image.naturalWidth") == 300
    assert str(photos / f"kind0/{name}") in page.inner_text("#picture")
    assert page.get_attribute("#picture a", "href") == page.get_attribute("#picture img", "src")


@pytest.mark.usefixtures("quick")
def test_a_card_gives_the_share_of_all_its_images(encoder, visit, tmp_path):
    write_images(tmp_path / "photos/train", [12, 9])
    write_images(tmp_path / "photos/test", [14, 9], first=100)
    for number in range(12):
        shutil.move(tmp_path / f"photos/train/kind0/{number}.png", tmp_path / f"photos/train/kind1/was{number}.png")
    cluster(tmp_path / "photos", 2, tmp_path / "out", encoder=encoder, labels=True)
    card = visit(tmp_path / "out").locator(".card").first.inner_text()
    assert "26 images" in card and "53% are labelled “kind0”" in card


@pytest.mark.usefixtures("quick")
def test_a_thousand_clusters_come_in_pages(encoder, visit, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (1500, 4, 4, 3), np.uint8)
    np.savez(tmp_path / "set.npz", images=images, labels=np.arange(1500) % 50)
    cluster(tmp_path / "set.npz", 1000, tmp_path / "out", encoder=encoder)
    page = visit(tmp_path / "out")
    assert (page.locator(".size").count(), page.locator("#confusion canvas").count()) == (1000, 1)
    page.click("#next")
    assert page.locator(".card .chip").all_text_contents() == [str(number) for number in range(48, 96)]
    page.fill("#find", "999")
    assert page.locator(".card .chip").all_text_contents() == ["999"]


def test_embeddings_are_shown_by_name_and_the_search_states_its_limit(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(html, "_SEARCHABLE", 10)
    monkeypatch.setattr(pictures, "_RANDOM_PICTURES", 10)
    np.save(tmp_path / "rows.npy", planted([200, 3], noise=0.01)[0])
    cluster(tmp_path / "rows.npy", 2, tmp_path, method="kmeans")
    page = visit(tmp_path)
    small = page.locator(".card").last.locator(".tile").all_inner_texts()
    assert sorted(small) == ["train/200", "train/201", "train/202"]
    assert first_match(page, "train/201") == ["train/201", "cluster", "1"]
    assert "of the names; clusters.csv and skipped.csv have all" in page.inner_text("#found")
