import csv
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from equipart.clusters import cluster, predict
from equipart.clusters.inputs import open_inputs
from equipart_data import DataError, thumbnails
from equipart_data.sources.embeddings import read_embeddings

LABELS = [number % 2 for number in range(8)]
NAMES = [f"img {number}.png" for number in range(8)]
MATRIX = (np.eye(2, 10)[LABELS] + np.random.default_rng(0).normal(0, 0.05, (8, 10))).astype(np.float32)
TENSOR = torch.from_numpy(MATRIX)
ROWS = list(zip(NAMES, MATRIX.tolist(), LABELS, strict=True))


def write_csv(path, rows, **options):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, **options).writerows(rows)


def wide(prefix, spell=str):
    header = ["filenames", *(f"{prefix}{number}" for number in range(10)), "labels"]
    return [header, *([name, *map(spell, vector), label] for name, vector, label in ROWS)]


def write_parquet(path, vectors):
    pq.write_table(pa.table({"filename": NAMES, **vectors, "label": LABELS}), path)


WITH_LABELS = {
    "plain.npz": lambda path: np.savez(path, embeddings=MATRIX, filenames=NAMES, labels=LABELS),
    "other_keys.npz": lambda path: np.savez_compressed(path, X=MATRIX, y=LABELS, keys=np.array(NAMES, "S")),
    "dict.pt": lambda path: torch.save({"features": TENSOR, "paths": NAMES, "labels": torch.tensor(LABELS)}, path),
    "tuple.pt": lambda path: torch.save((TENSOR.clone().requires_grad_(), NAMES, torch.tensor(LABELS)), path),
    "lists.parquet": lambda path: write_parquet(path, {"embedding": MATRIX.tolist()}),
    "fixed.parquet": lambda path: write_parquet(path, {"clip": pa.FixedSizeListArray.from_arrays(MATRIX.ravel(), 10)}),
    "wide.parquet": lambda path: write_parquet(path, {str(n): MATRIX[:, n] for n in sorted(range(10), key=str)}),
    "wide.csv": lambda path: write_csv(path, wide("embedding_")),
    "pandas.csv": lambda path: write_csv(path, [[n - 1 if n else "", *row] for n, row in enumerate(wide(""))]),
    "german.csv": lambda path: write_csv(
        path, [["May 2024"], [], *wide("f", lambda value: str(value).replace(".", ","))], delimiter=";"
    ),
    "lists.csv": lambda path: write_csv(path, [["image", "embedding", "class"], *ROWS]),
    "printed.tsv": lambda path: write_csv(
        path, [["id", "vector", "label"], *zip(NAMES, MATRIX, LABELS, strict=True)], delimiter="\t"
    ),
    "records.jsonl": lambda path: path.write_text(
        "\n".join(json.dumps(dict(zip(("file_name", "embedding", "label"), row, strict=True))) for row in ROWS)
    ),
}
WITH_NAMES = {
    "by_name.pt": lambda path: torch.save(dict(zip(NAMES, TENSOR[:, None], strict=True)), path),
    "no_header.csv": lambda path: write_csv(path, [[name, *vector] for name, vector, _ in ROWS]),
}


@pytest.mark.parametrize("name", WITH_LABELS | WITH_NAMES)
def test_each_form_gives_the_vectors_with_their_names(tmp_path, name):
    (WITH_LABELS | WITH_NAMES)[name](tmp_path / name)
    inputs = open_inputs(tmp_path / name, {})
    np.testing.assert_allclose(inputs.matrix, MATRIX, atol=1e-7)
    assert inputs.ids == NAMES
    assert inputs.labels.tolist() == (LABELS if name in WITH_LABELS else [-1] * 8)


def test_a_bare_tensor_is_like_a_bare_array(tmp_path):
    torch.save(TENSOR.bfloat16(), tmp_path / "a.pt")
    inputs = open_inputs(tmp_path / "a.pt", {})
    assert (inputs.ids[7], inputs.matrix.tolist()) == ("train/7", TENSOR.bfloat16().tolist())


@pytest.mark.parametrize(
    "text",
    [
        "path,x1,y1,x2,y2\na.png,0.1,0.2,0.5,0.5",
        "path,class_0,class_1,class_2\na.png,0,1,0\nb.png,1.0,0.0,0.0",
        "path,a,b,c,d,e,f,g,h\na.png" + ",0.5" * 8,
        "path,features\na.png,round and red",
        "a.png,0.5\nb.png,0.25",
    ],
)
def test_other_numbers_in_a_list_are_not_vectors(tmp_path, text):
    (tmp_path / "list.csv").write_text(text)
    assert read_embeddings(tmp_path / "list.csv") is None


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a file ran code",)


BAD = {
    "objects.npz": (lambda path: np.savez(path, x=MATRIX, names=np.array([Trap()])), "dtype=str"),
    "objects.pt": (lambda path: torch.save({"x": TENSOR, "names": Trap()}, path), "can run code"),
    "short.npz": (lambda path: np.savez(path, x=MATRIX, names=NAMES[:5]), "8 embeddings, and 5 values in names"),
    "two.npz": (lambda path: np.savez(path, a=MATRIX, b=MATRIX), r"several matrices \(a, b\)"),
    "empty.pt": (lambda path: path.touch(), "cannot be read"),
    "ragged.parquet": (lambda path: write_parquet(path, {"emb": [[1.0, 2.0]] * 7 + [[1.0]]}), "row 7: .* 1 values"),
    "text.csv": (lambda path: path.write_text("id,emb0,emb1\na,1,2\nb,1,x"), "line 3: 'x' is not a number"),
    "long.csv": (lambda path: path.write_text("id,emb0,emb1\na,1,2\nb,1,2,3"), "line 3: there are more cells"),
    "quote.csv": (lambda path: path.write_text('id,emb0,emb1,label\na,1,2,x\nb,1,2,"x\nc,3,4,y'), "line 3: a quote"),
    "closed later.csv": (lambda path: path.write_text('id,x,emb0,emb1\na,,1,2\nb,"x,1,2\nc,2",3,4'), "line 3: a quote"),
    "cut.csv": (lambda path: write_csv(path, [["id", "emb"], ["a", np.ones(2000)]]), "cut short"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_says_why(tmp_path, name):
    write, message = BAD[name]
    write(tmp_path / name)
    with pytest.raises(DataError, match=message):
        read_embeddings(tmp_path / name)


@pytest.mark.parametrize("as_list", [False, True])
def test_a_caption_may_have_several_lines(tmp_path, as_list):
    titles = ["emb"] if as_list else [f"emb{number}" for number in range(10)]
    rows = [
        [name, "one\ntwo, three", *([str(vector).replace(" ", "\n")] if as_list else vector)]
        for name, vector, _ in ROWS
    ]
    write_csv(tmp_path / "a.csv", [["id", "caption", *titles], *rows])
    assert open_inputs(tmp_path / "a.csv", {}).ids == NAMES


def test_no_row_vanishes_for_its_name(tmp_path):
    names = ["total eclipse.jpg", "Total-1", "sum of parts", "#1 fan.jpg", *NAMES[4:]]
    rows = [[name, *vector] for name, vector in zip(names, MATRIX.tolist(), strict=True)]
    header = ["id", *(f"emb{number}" for number in range(10))]
    write_csv(tmp_path / "a.csv", [header, *rows, ["# 2 fans"], ["no vector.jpg"], ["Total", *MATRIX.sum(0)]])
    cluster(tmp_path / "a.csv", 2, tmp_path / "out", device="cpu")
    assert [row[0] for row in read_rows(tmp_path / "out/clusters.csv")] == names
    assert {row[0] for row in read_rows(tmp_path / "out/skipped.csv")} == {"# 2 fans", "no vector.jpg", "Total"}

    write_csv(tmp_path / "bare.csv", [["whole.png", *[0, 5] * 5], *rows])
    assert open_inputs(tmp_path / "bare.csv", {}).ids == ["whole.png", *names]


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize(
    ("prefix", "count", "are_vectors"),
    [("rating_", 3, False), ("prob", 10, False), ("x", 3, False), ("emb", 3, True), ("", 10, True), ("net_", 64, True)],
)
def test_numbers_beside_images_that_exist_are_vectors_only_if_that_shows(tmp_path, suffix, prefix, count, are_vectors):
    columns = {"path": NAMES} | {f"{prefix}{n + 1}": MATRIX[:, n % 10].tolist() for n in range(count)}
    table = tmp_path / f"table{suffix}"
    if suffix == ".csv":
        write_csv(table, [list(columns), *zip(*columns.values(), strict=True)])
    else:
        pq.write_table(pa.table(columns), table)
    assert open_inputs(table, {}).matrix.shape == (8, count)
    for name in NAMES:
        Image.new("RGB", (8, 8)).save(tmp_path / name)
    inputs = open_inputs(table, {})
    assert (inputs.matrix is not None, list(inputs.ids)) == (are_vectors, NAMES)


def read_rows(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.reader(file))[1:]


def test_embeddings_are_clustered_with_their_names_and_pictures(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    for number, name in enumerate(NAMES[:-1]):
        Image.new("RGB", (8, 8), (30 * number, 0, 0)).save(tmp_path / "elsewhere" / name)
    table = tmp_path / "vectors.csv"
    write_csv(table, [*wide("embedding_"), ["blank.png"]])
    summary = cluster(table, 2, tmp_path / "out", root=tmp_path / "elsewhere", device="cpu")
    assert (summary["ari"], summary["root"], summary["encoder"]) == (1, str(tmp_path / "elsewhere"), None)
    assert [row[0] for row in read_rows(tmp_path / "out/clusters.csv")] == NAMES
    assert read_rows(tmp_path / "out/skipped.csv") == [["blank.png", "its embedding holds NaN or infinity"]]
    pictures = open_inputs(table, {"image_root": tmp_path / "elsewhere"}).images["train"]
    assert thumbnails(pictures, [2, 7], 4)[:, 0, 0].tolist() == [[60, 0, 0], [128, 128, 128]]

    cluster(table, 2, tmp_path / "bare", device="cpu")
    has_jpeg = [bool(re.search("/9j/", (tmp_path / name / "report.html").read_text())) for name in ("out", "bare")]
    assert has_jpeg == [True, False]
    predict(tmp_path / "out", table, tmp_path / "again.csv", device="cpu")
    assert read_rows(tmp_path / "again.csv") == read_rows(tmp_path / "out/clusters.csv")
