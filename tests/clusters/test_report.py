import base64
import io

import numpy as np
import torch
from cluster_cases import MARKUP, page_data, planted, table
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier

from equipart.clusters.report.map_layout import lay_out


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
