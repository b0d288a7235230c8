"""The report's data, and the page in a browser."""

import base64
import io
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from cluster_cases import MARKUP, assigned, page_data, pattern, planted, table, write_images
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier

from equipart.clusters import cluster
from equipart.clusters.commands.predict import Predictor
from equipart.clusters.folder.tables import Names
from equipart.clusters.report import html, pictures
from equipart.clusters.report.findings import Findings
from equipart.clusters.report.map_layout import lay_out
from equipart.clusters.result import assign

pytestmark = pytest.mark.slow
pytest_plugins = ["browsing"]


def test_the_report_shows_the_right_images(awkward):
    photos, out = awkward
    data, rows = page_data(out), table(out / "clusters.csv")
    ids = data["items"]["id"]
    assert [entry["size"] for entry in data["clusters"]] == [71, 31, 20]
    best = sorted((row for row in rows if row["cluster"] == "0"), key=lambda row: -float(row["score"]))
    typical, borderline = ([ids[item] for item in data["clusters"][0][kind]] for kind in ("typical", "borderline"))
    assert set(typical) == {row["id"] for row in best[:36]}
    assert borderline[0] == ids[(data["outliers"] + data["unusual"])[0]] == "kind0/odd.png"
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
    names = [f"crop_{number}.png" for number in range(300)] + ["0002.png", "=sum.png", "CROP_7.png", "Blüte—a.png"]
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

    paths = [(quoted.format(photos / "crop_5.png"), "crop_5.png") for quoted in ("{}", '"{}"', "'{}' ")]
    for query, name in [("crop_28", "crop_28.png"), ("0002", "0002.png"), ("blute-a", "Blüte—a.png"), *paths]:
        assert first_match(page, query) == [name, "cluster", str(expected[name])]
        assert page.locator(".card .chip").all_inner_texts() == [str(expected[name])]
    assert first_match(page, "broken") == ["crop_broken.png", "skipped:", "empty", "file"]
    assert "among all 305 names" in page.inner_text("#found")

    page.fill("#find", "")
    page.locator(".card input").first.fill("Straße")
    page.fill("#find", "strasse")
    assert page.inner_text("#found-count") == f"{list(expected.values()).count(0)} matches"


def test_pictures_open_whole_and_copies_can_be_judged(encoder, visit, tmp_path):
    photos = write_images(tmp_path / "a #1 photos", [20, 20])
    name = "a long name, 100% of which #must? be read.png"
    large = Image.fromarray(pattern(5, 0)).resize((300, 200), Image.Resampling.BICUBIC)
    large.save(photos / f"kind0/{name}")
    large.save(photos / "kind0/b.png", compress_level=0)
    for number in range(7):
        shutil.copy(photos / f"kind0/{name}", photos / f"kind1/copy{number}.png")
    (photos / "kind1/copy0.png").rename(photos / "kind1/b.png")
    cluster(photos, 3, tmp_path / "out", encoder=encoder)

    page = visit(tmp_path / "out")
    page.click("#duplicate-list .more")
    captions = page.locator("#detail figcaption").all_inner_texts()
    assert len(captions) == 9 and sum("exact copy A" in caption for caption in captions) == 8
    assert name in captions[0] and "300 × 200 pixels" in captions[0] and " kB" in captions[0]  # noqa: RUF001
    assert "300 × 200 pixels" in captions[1] and "similarity " in captions[1]  # noqa: RUF001
    assert [caption.split()[0] for caption in captions[1:4]] == ["kind0/b.png", "kind1/b.png", "copy1.png"]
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
    assert "26 images" in card and "53% are “kind0”" in card


@pytest.mark.usefixtures("quick")
def test_a_thousand_clusters_come_in_pages(encoder, visit, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (1500, 4, 4, 3), np.uint8)
    np.savez(tmp_path / "set.npz", images=images, labels=np.arange(1500) % 50)
    cluster(tmp_path / "set.npz", 1000, tmp_path / "out", encoder=encoder)
    page = visit(tmp_path / "out")
    assert (page.locator(".size").count(), page.locator("#confusion .bars .name").count()) == (1000, 50)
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


def test_a_picture_has_a_verdict_and_neighbours_and_stepping_keeps_the_focus(awkward, visit):
    page = visit(awkward[1])
    tiles = page.locator(".card").first.locator(".tiles").first.locator(".tile:nth-last-child(-n + 3)")
    tiles.first.click()
    assert "No: it fits its cluster" in page.inner_text("#picture")
    page.focus("#picture >> text=Next →")
    for _ in range(tiles.count() + 1):
        page.keyboard.press("Enter")
    assert page.is_visible("#picture") and tiles.last.get_attribute("title") in page.inner_text("#picture")
    page.keyboard.press("Escape")

    page.fill("#find", "kind1/3.png")
    page.click("#files .file")
    neighbours = page.locator(".neighbours button")
    ids = [each.get_attribute("title") for each in neighbours.all()]
    assert len(ids) == 8 and ids[0] == f"kind1/{MARKUP}.png" and all(name.startswith("kind1/") for name in ids)
    neighbours.first.click()
    assert page.inner_text("#picture h2") == f"{MARKUP}.png"
    assert neighbours.first.get_attribute("title") == "kind1/3.png"


@pytest.mark.usefixtures("quick")
def test_the_outliers_are_those_that_the_header_counts(visit, tmp_path):
    cluster(planted([3000, 3000])[0], 2, tmp_path, method="kmeans")
    marked = {row["id"] for row in table(tmp_path / "outliers.csv") if row["is_outlier"] == "1"}
    page = visit(tmp_path)
    assert set(page.locator("#outlier-list .name").all_inner_texts()) == marked
    assert page.inner_text("header dt:text-is('outliers') + dd") == str(len(marked))
    page.locator("#outlier-list button").first.click()
    assert "Yes: it fits no cluster" in page.inner_text("#picture")
    assert "of 6,000 that this page holds" in page.text_content("#picture h3")


def test_the_map_moves_to_a_cluster_and_is_pinched_and_reset(awkward, visit):
    page = visit(awkward[1], has_touch=True)
    box = page.locator("#map").bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    screen = page.context.new_cdp_session(page)
    for kind, gap in [("touchStart", 20), ("touchMove", 60), ("touchMove", 200), ("touchEnd", None)]:
        fingers = [{"x": x + side * gap, "y": y} for side in (-1, 1)] if gap else []
        screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
    page.wait_for_function("() => Math.abs(view.zoom - 10) < 0.5")

    for number in range(3):
        page.locator(".card .title").nth(number).click()
        page.click("text=Show on the map")
        assert number in page.evaluate("drawMap(), targets.map(([item]) => items.cluster[item])")
    page.click("#zoom-reset")
    assert page.evaluate("view.zoom") == 1


def report_new_images(out, source, folder, *, outliers=(), new_kinds=(), is_old=False):
    predictor = Predictor.load(out, torch.device("cpu"))
    inputs = predictor.open(source)
    result = assign(predictor.model, inputs, predictor.embed(inputs))
    is_outlier = np.isin(result.ids, outliers)
    scores = torch.empty(len(is_outlier), 0) if is_old else 9.0 * torch.tensor(is_outlier)
    result = replace(result, assignments=result.assignments._replace(outlier_scores=scores))
    if is_old:
        result.model.outliers = None
    kinds = [np.flatnonzero([name.startswith(kind) for name in result.ids]) for kind in new_kinds]
    names = Names({0: MARKUP})
    findings = Findings.of_prediction(result, is_outlier, {}, kinds)
    html.write_prediction_report(folder / "report.html", result, findings, names, title="new", facts={})
    return folder


@pytest.mark.usefixtures("quick")
def test_new_images_that_fit_no_cluster_are_shown_apart(awkward, visit, tmp_path):
    new = write_images(tmp_path / "new", [6, 0, 0, 0, 4], first=500)
    page = visit(report_new_images(awkward[1], new, tmp_path, outliers=["kind0/500.png"], new_kinds=["kind4"]))
    assert page.locator(".card strong").all_inner_texts() == ["5"] and page.inner_text(".card .named") == MARKUP
    tiles = {tile.get_attribute("title") for tile in page.locator(".card .tile").all()}
    assert tiles == {f"kind0/{number}.png" for number in range(501, 506)}
    assert page.locator("#new-kinds figure").count() == 4 and page.locator("#outlier-list figure").count() == 1
    assert page.locator(".size > :last-child").all_inner_texts() == ["4", "1", "5", "0", "0"]
    assert first_match(page, "kind0/500")[-2:] == ["no", "cluster"]
    page.click("#new-kinds >> text=Show on the map")
    page.locator("#new-kinds figure").first.click()
    assert "one of a group that fits no cluster" in page.inner_text("#picture")
    assert page.locator("input:not(#find), #duplicates, #labels, b").count() == 0


@pytest.mark.parametrize("options", [{"is_old": True}, {"outliers": ["kind0/0.png"]}], ids=["old model", "outlier"])
def test_one_new_image_has_a_page(awkward, visit, tmp_path, options):
    page = visit(report_new_images(awkward[1], write_images(tmp_path / "new", [1]), tmp_path, **options))
    assert page.locator(".card").count() == ("is_old" in options)
    page.locator(".card .tile, #outlier-list button").click()
    assert ("Outlier" in page.inner_text("#picture")) == ("outliers" in options)
