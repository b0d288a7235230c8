"""Names and labels that are typed into the report: they are kept, saved and loaded, or the page warns."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from cluster_cases import MARKUP, assigned, page_data, planted

from equipart.clusters import cluster
from equipart.clusters.embed import StoredFeatures
from equipart.clusters.folder.tables import Names, read_labels, read_names, safe_id
from equipart.clusters.inputs import Inputs
from equipart.clusters.model import ClusterModel
from equipart.clusters.report import pictures
from equipart.clusters.report.html import write_report
from equipart.clusters.result import assign

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]
pytest_plugins = ["browsing"]

ROWS, KINDS = planted([40, 30, 20])  # The clusters are numbered as the kinds.
NO_STORAGE = "Object.defineProperty(window, 'localStorage', { get() { throw new Error('forbidden'); } })"
FULL_STORAGE = "Storage.prototype.setItem = () => { throw new Error('full'); }"


@pytest.fixture
def folder(tmp_path):
    cluster(ROWS, 3, tmp_path / "out", method="kmeans")
    return tmp_path / "out"


def rewrite_report(folder, ids, names, labels):
    inputs = Inputs(ids, {"train": range(len(ROWS))}, KINDS, ["a", "b", "c"], matrix=ROWS)
    batches = StoredFeatures.from_matrix(ROWS, allow_zero=False).chunks(torch.device("cpu"))
    result = replace(assign(ClusterModel.load(folder), inputs, batches).with_duplicates(), labels=labels)
    write_report(folder / "report.html", result, Names(names), title="", facts={}, scores=result.scores, choice=None)
    return result


def name(page, number, text):
    page.fill(f"#cards [data-keys~=name{number}]", text)
    page.keyboard.press("Enter")


def open_picture(page, image_id):
    page.evaluate("(id) => openItem(items.id.indexOf(id))", image_id)


def label(page, image_id, text):
    open_picture(page, image_id)
    page.fill("#picture input", text)
    page.keyboard.press("Escape")


def move(page, image_id, number):
    open_picture(page, image_id)
    page.select_option("#picture select", value=str(number))
    page.keyboard.press("Escape")


def save(page, kind, folder):
    with page.expect_download() as download:
        page.click(f"#save-{kind}")
    download.value.save_as(folder / download.value.suggested_filename)
    return read_names(folder) if kind == "names" else read_labels(folder)


def load(page, kind, path):
    before = page.inner_text("main")
    with page.expect_file_chooser() as chooser:
        page.click(f"#load-{kind}")
    chooser.value.set_files(path)
    page.wait_for_function("(before) => document.querySelector('main').innerText !== before", arg=before)


def test_names_are_typed_merged_kept_and_saved(awkward, visit, tmp_path):
    page = visit(awkward[1])
    text = f'={MARKUP}, "é"'
    for number in (2, 1):
        name(page, number, f" {text} ")
    page.wait_for_function("() => groups.length === 2")
    page.reload()
    assert page.locator(".card strong").all_inner_texts() == ["71", "51"]
    assert page.locator("b, img").count() == 0
    assert save(page, "names", tmp_path) == {1: text, 2: text}
    assert "\n1,\"'=" in (tmp_path / "names.csv").read_text()


def test_a_reload_from_within_a_field_and_a_second_tab_lose_nothing(folder, visit):
    one, other = visit(folder), visit(folder)
    one.locator(".card input").first.fill("wild cats")
    one.reload()
    name(other, 1, "dogs")
    open_picture(other, "train/3")
    other.locator("#picture input").fill("a fox")
    other.reload()
    one.wait_for_function("() => labelOf('train/3')")
    label(one, "train/4", "owl")
    other.wait_for_function("() => labelOf('train/4')")
    assert one.locator(".card input").nth(1).input_value() == "dogs"
    assert save(one, "names", folder) == {0: "wild cats", 1: "dogs"}
    other.wait_for_selector("#unsaved-names", state="hidden")
    assert save(other, "labels", folder) == {"train/3": "a fox", "train/4": "owl"}
    other.reload()
    assert len(other.warnings) == 1  # Only while something was unsaved.


@pytest.mark.parametrize("script", [NO_STORAGE, FULL_STORAGE], ids=["forbidden", "full"])
def test_without_storage_the_page_warns_and_still_saves(folder, visit, script):
    page = visit(folder, script=script)
    name(page, 0, "cats")
    label(page, "train/3", "fox")
    name(page, 1, "dogs")
    assert "does not keep them" in page.inner_text("#names-note") and page.locator("nav .warning").count() == 2
    assert save(page, "names", folder) == {0: "cats", 1: "dogs"}
    with page.expect_event("close"):
        page.close(run_before_unload=True)
    assert len(page.warnings) == 1


def test_unsaved_work_passes_to_the_next_report_or_is_listed(folder, visit, tmp_path):
    page = visit(folder)
    name(page, 0, "cats")
    label(page, "train/3", "fox")
    move(page, "train/4", 1)
    move(page, "train/5", 2)
    name(page, 2, "owls")

    # The last kind grows to be the first cluster, and the others move down.
    grown = np.concatenate([ROWS, ROWS[70:] + 0.01, ROWS[70:] - 0.01])
    cluster(grown, 3, folder, method="kmeans", fresh=True)
    assert [assigned(folder / "clusters.csv")[f"train/{row}"] for row in (70, 0, 40)] == [0, 1, 2]
    page.reload()
    page.reload()
    assert save(page, "names", tmp_path) == {1: "cats"}
    assert save(page, "labels", tmp_path) == {"train/3": "fox", "train/4": "cluster 2", "train/5": "owls"}
    assert page.locator("#notices li").count() == 1 and "“owls”" in page.inner_text("#notices")
    page.click("#dismiss")

    # Once the folder has the names, they are no longer pending.
    shutil.copy(tmp_path / "names.csv", folder)
    cluster(grown, 3, folder, method="kmeans")
    page.reload()
    assert page.inner_text("#names-note") == "1 name, from names.csv." and page.is_hidden("#notices")

    move(page, "train/6", 2)
    cluster(grown, 1, folder, method="kmeans")
    page.reload()
    assert "“cluster 2” was typed in an earlier report as the label of train/6" in page.inner_text("#notices")
    assert save(page, "labels", tmp_path) == {"train/3": "fox", "train/5": "owls"}


def test_another_browser_says_what_it_lacks_and_loads_it(folder, visit, tmp_path):
    first = visit(folder)
    name(first, 0, '=cats; "wild", é')
    name(first, 1, "dogs")
    label(first, "train/3", "@fox")
    names, labels = save(first, "names", folder), save(first, "labels", folder)
    assert "downloaded as names.csv" in first.inner_text("#names-note")

    page = visit(folder, profile="another")
    name(page, 1, "wolves")
    name(page, 2, "owls")
    assert "load it before you save" in page.inner_text("#clusters .saver")
    load(page, "names", folder / "names.csv")
    load(page, "labels", folder / "labels.csv")
    assert save(page, "names", tmp_path) == {0: names[0], 1: "wolves", 2: "owls"}
    assert save(page, "labels", tmp_path) == labels
    assert "“dogs” for cluster 1" in page.inner_text("#notices")

    for number, content in enumerate([b'id,name\na,"open\nb,c', b"id,name\na,cats, black", b"id,name\na,\xe9", b"a,b"]):
        (tmp_path / f"{number}.csv").write_bytes(content)
        load(page, "labels", tmp_path / f"{number}.csv")
        assert f"{number}.csv was not loaded" in page.inner_text("#notices")
    (tmp_path / "sheet.csv").write_text("Name;ID\ncats, black;train/8\n")
    load(page, "labels", tmp_path / "sheet.csv")
    assert save(page, "labels", tmp_path) == labels | {"train/8": "cats, black"}


def test_awkward_ids_and_names_are_read_back_exactly(folder, visit):
    texts = ["=1+1", "-x", "@a;=b;'+c", "'=q", 'a,"b"', "é ü 猫", "__proto__", "007", MARKUP, "a\\xe9", "'"]
    ids = [*texts, " padded ", "tab\there", "two\nlines"]
    ids += [f"{number}.png" for number in range(len(ROWS) - len(ids))]
    stored = {safe_id(f"{text} gone"): text for text in texts} | {"5.png": "kept", "6.png": "removed"}
    rewrite_report(folder, ids, {}, stored)
    page = visit(folder)
    typed = dict(zip(ids, [*reversed(texts), "a", "b", "c"], strict=False))
    # Opening a dialog for each would take most of the time.
    page.evaluate("""(typed) => typed.forEach(([id, value]) => {
        Object.assign(labelField(id), { value }).dispatchEvent(new Event("input"));
    })""", list(map(list, typed.items())))  # fmt: skip
    open_picture(page, "6.png")
    page.click("#picture >> text=Remove")
    page.reload()
    del stored["6.png"]
    assert save(page, "labels", folder) == stored | {safe_id(image_id): text for image_id, text in typed.items()}
    assert page.locator("b, img").count() == 0


def test_labels_follow_their_clusters_and_are_shown_and_left_out_of_the_scores(folder, visit, monkeypatch):
    monkeypatch.setattr(pictures, "_RANDOM_PICTURES", 1)
    monkeypatch.setattr(pictures, "_MAX_PER_CLUSTER", 3)
    stored = {"0": "pets", "40": "pets", "gone": "pets"}
    rewrite_report(folder, list(map(str, range(90))), {0: "pets", 1: "pets"}, stored)
    data = page_data(folder)
    assert sum(count for *_, count in data["confusion"]) == 88 and len(data["items"]["id"]) < 40
    page = visit(folder)
    assert "count 88 embeddings" in page.inner_text("#scores")
    assert page.locator("#labelled [data-label=pets]").all_inner_texts() == ["0", "40"]

    one, two, three = (data["items"]["id"][item] for item in data["suggestions"][:3])
    page.locator("#suggestions input").first.focus()
    page.keyboard.type("cluster 2\nbirds\nbird\n")
    assert save(page, "labels", folder) == stored | {one: "cluster 2", two: "birds", three: "bird"}
    page.wait_for_selector("#known-names [value=bird]", state="attached")

    page.locator("#cards [data-keys=name2]").press_sequentially("birds\n")
    name(page, 2, "owls")
    page.click(".card .title")
    page.fill("#detail [data-keys=name1]", "dogs")
    page.keyboard.press("Escape")
    assert save(page, "labels", folder) == stored | {"40": "dogs", one: "owls", two: "owls", three: "bird"}


def test_a_merge_in_a_dialog_renews_it_and_keeps_the_focus(folder, visit):
    page = visit(folder)
    name(page, 0, "cats")
    page.locator(".card .title").nth(2).click()
    page.fill("#detail input", "cats")
    page.keyboard.press("Enter")
    page.wait_for_function("() => groups.length === 2")
    assert page.inner_text("#detail .title strong") == "60"
    assert page.get_attribute(":focus", "aria-label") == "Name of cluster 2"
    page.keyboard.press("Escape")
    page.wait_for_selector(".card:focus >> text=60")


def test_paging_after_merges_shows_every_cluster_once(visit, tmp_path):
    cluster(planted([3] * 100, noise=0.01)[0], 100, tmp_path, method="kmeans")
    page = visit(tmp_path)
    name(page, 0, "a")
    name(page, 1, "a")
    name(page, 2, "b")
    page.click("#next")
    name(page, 60, "b")
    page.wait_for_function("() => groups.length === 98")
    page.click("#previous")
    name(page, 3, "a")
    page.wait_for_function("() => groups.length === 97")
    seen = page.locator(".card .chip").all_inner_texts()
    while page.is_enabled("#next"):
        page.click("#next")
        seen += page.locator(".card .chip").all_inner_texts()
    assert sorted(map(int, seen)) == list(range(100))
    assert page.inner_text("#page") == "94 to 97 of 97"
