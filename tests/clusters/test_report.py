import base64
import io
import shutil

import numpy as np
import pytest
import torch
from cluster_cases import page_data, pattern, planted, table, write_images
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier

from equipart.clusters import cluster
from equipart.clusters.duplicates import near_duplicates
from equipart.clusters.layout import lay_out

MARKUP = "<b>=x<!--<script>{{ 1 }}<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def awkward(encoder, tmp_path_factory):
    """The result for a folder with copies, an oddity, a broken file, and markup in every kind of name."""
    base = tmp_path_factory.mktemp("report")
    photos = write_images(base / MARKUP, [70, 30, 20])
    shutil.copy(photos / "kind1/3.png", photos / f"kind1/{MARKUP}.png")
    Image.fromarray(pattern(0, 0) // 2 + pattern(9, 0) // 2).save(photos / "kind0/odd.png")
    (photos / f"kind0/{MARKUP}.jpg").touch()
    (photos / "kind2").rename(photos / MARKUP)
    cluster(photos, "2,3", base / "out", encoder=encoder)
    return photos, base / "out"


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


def test_near_duplicates_are_found_among_many_rows_and_nothing_else_is():
    rows = torch.tensor(planted([500] * 10, dim=64, noise=0.1)[0])
    near = rows[:100] + 0.01 * torch.randn(100, 64, generator=torch.Generator().manual_seed(0))
    groups = near_duplicates(torch.cat([rows, near, rows[-1].expand(700, -1)]))
    assert groups[0].tolist() == [4999, *range(5100, 5800)]
    pairs = {tuple(group.tolist()) for group in groups[1:]}
    assert pairs <= {(row, 5000 + row) for row in range(100)} and len(pairs) >= 98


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
    """Opens a report offline. Any error, alert or request for another file fails the test."""
    page, faults = browser.new_page(offline=True), []
    page.set_default_timeout(120_000)
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda fault: faults.append(fault))
    page.on("request", lambda sent: sent.url.startswith("blob:") or sent.is_navigation_request() or faults.append(sent))
    yield lambda folder: page.goto((folder / "report.html").as_uri()) and page
    page.close()
    assert not faults


def test_the_page_works_in_a_browser_and_names_stay_text(awkward, visit):
    page = visit(awkward[1])
    assert page.locator(".card strong").all_inner_texts() == ["71", "31", "20"]
    for part in ("h1", "#cards", "#confusion", "#duplicates", "#skipped"):
        assert MARKUP in page.text_content(part)
    assert page.locator("b, img").count() == 0
    assert page.inner_text("#choice .chosen").split()[0] == "3"

    page.fill("#find", "KIND1")
    page.locator(".card").press("Enter")
    assert page.locator("#detail figure").count() == 31
    page.keyboard.press("Escape")

    page.click("#as-dots")
    item, x, y = page.evaluate("drawMap(), targets.find(([item]) => items.id[item] === 'kind0/odd.png')")[:3]
    page.hover("#map", position={"x": x, "y": y})
    assert "cluster 0" in page.inner_text("#tip")
    page.click("#map", position={"x": x, "y": y})
    assert page.inner_text("#detail .chip") == str(page_data(awkward[1])["items"]["cluster"][item])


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


def test_embeddings_are_shown_by_name(visit, tmp_path):
    np.save(tmp_path / "rows.npy", planted([5, 3])[0])
    cluster(tmp_path / "rows.npy", 2, tmp_path)
    assert sorted(visit(tmp_path).locator(".card .tile").all_inner_texts()) == [f"train/{row}" for row in range(8)]
