import itertools
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch
from cluster_cases import assert_same_table, assigned, contents, files_limited_to, pattern, table, write_images
from PIL import Image

from commands import equipart
from equipart.clusters import ClusterModel, cluster
from equipart.clusters.embed import embed
from equipart.clusters.folder import store
from equipart.clusters.folder.store import EmbeddingStore
from equipart.clusters.inputs import open_inputs
from equipart.common import precision as precision_module
from equipart.errors import InputError
from equipart.models import build_encoder, load_encoder, save_encoder
from equipart_data import DataError, FileImages

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick")]


def spoil(photos):
    Image.fromarray(pattern(0, 99)).resize((200, 200)).save(photos / "kind0/half.jpg")
    os.truncate(photos / "kind0/half.jpg", 1500)
    (photos / "kind1/empty.png").touch()
    (photos / "kind2/page.jpg").write_text("<html></html>")
    (photos / "kind2/phone.heic").write_bytes(b"ftypheic")
    return {"kind0/half.jpg", "kind1/empty.png", "kind2/page.jpg", "kind2/phone.heic"}


def results(out):
    caches = ("embedding_store/", ".equipart/images-")
    return {name: data for name, data in contents(out).items() if not str(name).startswith(caches)}


def test_every_image_ends_in_a_cluster_or_is_skipped_with_a_reason(photos, encoder, tmp_path):
    bad, out = spoil(photos), tmp_path / "out"
    before = contents(photos)
    summary = cluster(photos, 3, out, encoder=encoder)
    clusters, skipped = assigned(out / "clusters.csv"), table(out / "skipped.csv")
    assert {row["id"] for row in skipped if row["reason"]} == bad
    assert clusters == {str(name): int(name.parent.name[-1]) for name in before if str(name) not in bad}  # by size
    assert (summary["images"], summary["skipped"], summary["acc"]) == (30, 4, 1.0)
    assert contents(photos) == before
    in_order, _ = ClusterModel.load(out).assign(torch.tensor(np.load(out / "embeddings.npy")))
    assert in_order.tolist() == list(clusters.values())


def test_only_the_train_split_is_learnt_from_and_labels_change_nothing(encoder, tmp_path):
    write_images(tmp_path / "set/train", [8, 6])
    write_images(tmp_path / "set/test", [2, 2, 20], first=100)
    summary = cluster(tmp_path / "set", 2, tmp_path / "both", encoder=encoder)
    blind = cluster(tmp_path / "set/train", 2, tmp_path / "train", encoder=encoder, labels=False)
    torch.testing.assert_close(*(ClusterModel.load(tmp_path / name).centroids for name in ("both", "train")))
    assert (summary["split"], summary["images"], "acc" in blind) == ("test", 38, False)


def test_a_list_of_paths_is_clustered_against_its_labels(photos, encoder, tmp_path):
    rows = [f"photos/kind{kind}/{number}.png;{label}" for kind, label in enumerate(["été", "b"]) for number in range(5)]
    (tmp_path / "list.csv").write_text("\r\n".join(["Path;Label", *rows, "photos/gone.png;b"]), encoding="utf-16")
    summary = cluster(tmp_path / "list.csv", 2, tmp_path / "out", encoder=encoder)
    assert (summary["images"], summary["skipped"], summary["acc"]) == (10, 1, 1.0)


def test_only_new_and_changed_files_are_embedded_again(photos, encoder, out, encoded, tmp_path):
    cluster(photos, 2, out, encoder=encoder)
    assert set(assigned(out / "clusters.csv").values()) == {0, 1}
    (photos / "kind0/1.png").unlink()
    Image.fromarray(pattern(2, 50)).save(photos / "kind0/2.png")
    Image.fromarray(pattern(1, 50)).save(photos / "kind1/new.png")
    cluster(photos, 3, out, encoder=encoder)
    assert encoded == [[], ["kind0/2.png", "kind1/new.png"]]
    cluster(photos, 3, tmp_path / "fresh", encoder=encoder)
    assert_same_table(out / "clusters.csv", tmp_path / "fresh/clusters.csv")


def test_other_weights_other_reading_or_a_deleted_store_embed_everything_again(photos, encoder, out, encoded, tmp_path):
    other = load_encoder(encoder)
    other.backbone[0].weight.data[0] *= 2
    save_encoder(other, tmp_path / "other.safetensors")
    cluster(photos, 3, out, encoder=tmp_path / "other.safetensors")
    cluster(photos, 3, out, encoder=tmp_path / "other.safetensors", background="black")
    shutil.rmtree(out / "embedding_store")
    cluster(photos, 3, out, encoder=out)
    assert list(map(len, encoded)) == [30] * 3


def test_settings_that_are_left_out_keep_their_stored_values(photos, encoder, encoded, tmp_path, capsys):
    out = tmp_path / "out"
    cluster(photos, 3, out, encoder=encoder, background="black", precision="bf16")
    assert cluster(photos, 2, out)["precision"] == "bf16"
    assert "keeping the earlier --background black" in capsys.readouterr().out
    assert cluster(photos, 2, out, precision="fp32")["precision"] == "fp32"
    assert list(map(len, encoded)) == [30, 0, 30]


def test_bf16_is_the_default_where_the_hardware_has_it(photos, encoder, out, tmp_path, monkeypatch):
    monkeypatch.setattr(precision_module, "has_fast_bf16", lambda device: True)
    assert cluster(photos, 3, tmp_path / "fast", encoder=encoder)["precision"] == "bf16"
    exact, fast = (torch.tensor(np.load(tmp_path / name / "embeddings.npy")) for name in ("out", "fast"))
    assert not torch.equal(exact, fast) and torch.cosine_similarity(exact, fast).min() > 0.999
    assert assigned(tmp_path / "fast/clusters.csv") == assigned(out / "clusters.csv")
    stored = ClusterModel.load(tmp_path / "fast").encoder.state_dict()
    torch.testing.assert_close(stored, load_encoder(encoder).state_dict(), atol=0, rtol=0)


def test_a_killed_job_resumes(photos, encoder, encoded, tmp_path):
    def die_within_the_third_batch():
        append = EmbeddingStore.append

        calls = itertools.count(1)

        def torn(store, keys, features):
            append(store, keys, features)
            if next(calls) == 3:
                os.truncate(store.path, store.path.stat().st_size - 3)
                os.kill(os.getpid(), signal.SIGKILL)

        EmbeddingStore.append = torn

    out = tmp_path / "out"
    options = "--k", 3, "--out", out, "--encoder", encoder, "--batch-size", 4
    (ending,) = equipart("cluster", photos, *options, before=die_within_the_third_batch)
    assert ending.status == -signal.SIGKILL
    cluster(photos, 3, out, encoder=encoder)
    cluster(photos, 3, tmp_path / "whole", encoder=encoder)
    assert encoded[0] == encoded[1][11:]
    assert_same_table(out / "clusters.csv", tmp_path / "whole/clusters.csv")
    assert contents(out).keys() == contents(tmp_path / "whole").keys()


@pytest.mark.parametrize("limit", [100, 17_000, 30_000], ids=["store", "more of the store", "report"])
def test_a_full_disk_leaves_the_earlier_results_whole(limit, photos, encoder, out):
    before = results(out)
    write_images(photos, [5], first=100)
    with pytest.raises(OSError, match="too large") as caught, files_limited_to(limit):
        cluster(photos, 2, out, encoder=encoder)
    assert str(out) in str(caught.value)
    assert results(out) == before
    assert cluster(photos, 2, out, encoder=encoder)["images"] == 35


def test_three_ranks_give_the_result_of_one_and_fail_together(photos, encoder, ranks, tmp_path):
    write_images(photos, [50, 30, 23], first=100)  # The last batch leaves two ranks without an image.
    spoil(photos)
    options = {"encoder": encoder, "method": "neighbours", "batch_size": 5, "device": "cpu"}
    alone = cluster(photos, [2, 3], tmp_path / "one", **options)
    together = ranks(3).run(cluster, photos, [2, 3], tmp_path / "three", **options)
    assert [summary["clusters"] for summary in together] == [alone["clusters"]] * 3
    assert_same_table(tmp_path / "one/clusters.csv", tmp_path / "three/clusters.csv", tolerance=1e-3)
    assert table(tmp_path / "one/skipped.csv") == table(tmp_path / "three/skipped.csv")

    def too_many():
        with pytest.raises(InputError) as caught:
            cluster(photos, 135, tmp_path / "three", **options)
        return str(caught.value)

    assert ranks(3).run(too_many) == ["--k 135 is more than the 133 usable images"] * 3


def test_ranks_share_the_checksums_and_meet_only_every_few_batches(photos, encoder, ranks, tmp_path):
    write_images(photos, [50, 30, 20], first=100)  # 65 for each rank

    def count_calls(seconds):
        """The stop's polls are all-reduces, and are not counted here."""
        calls = Counter()

        def counted(owner, name, kind):
            function = getattr(owner, name)
            return patch.object(owner, name, lambda *args, **kwargs: calls.update([kind]) or function(*args, **kwargs))

        c10d = torch.distributed.distributed_c10d
        with (
            patch.object(store, "_SECONDS_BETWEEN_WRITES", seconds),
            patch.object(store, "chunk_rows", lambda dim: 16),  # so at most 32 batches are held
            counted(FileImages, "checksum", "checksums"),
            counted(c10d, "all_gather", "collectives"),
            counted(c10d, "gather", "collectives"),
            counted(c10d, "broadcast", "collectives"),
            counted(store, "generalized_gather", "meetings"),
        ):
            cluster(photos, 3, tmp_path / str(seconds), encoder=encoder, batch_size=1, device="cpu")
        return calls

    slow, fast = (ranks(2).run(count_calls, seconds) for seconds in (0, 10**6))
    assert [calls["checksums"] for calls in fast] == [65, 65]
    assert (slow[1]["meetings"], fast[1]["meetings"]) == (65, 3)  # Slow batches are stored one by one.
    assert slow[1]["collectives"] - fast[1]["collectives"] == 4 * (65 - 3)
    assert_same_table(tmp_path / "0/clusters.csv", tmp_path / f"{10**6}/clusters.csv")


@pytest.mark.parametrize("failing", [1, 30], ids=["first", "last"])
def test_a_failed_write_to_the_store_ends_all_ranks(failing, photos, encoder, ranks, tmp_path):
    def fail():
        calls = itertools.count(1)

        def append(*_):
            if next(calls) == failing:
                raise OSError("the disk is full")

        with patch.object(EmbeddingStore, "append", append), pytest.raises(OSError, match="the disk is full"):
            cluster(photos, 3, tmp_path / "out", encoder=encoder, batch_size=1, device="cpu")

    ranks(2).run(fail)


def test_a_first_fit_imports_no_slow_library_that_it_does_not_need(photos, encoder, tmp_path):
    job = f"from equipart.clusters import cluster; cluster({str(photos)!r}, 3, 'out', encoder={str(encoder)!r})"
    output = subprocess.check_output([sys.executable, "-c", f"{job}; import sys; print(*sys.modules)"], cwd=tmp_path)
    assert {"sklearn", "scipy.stats", "scipy.sparse"} & set(output.decode().split()) == {"scipy.sparse"}


@pytest.mark.parametrize(
    ("source", "k", "options", "message"),
    [
        ("empty", 3, {}, "holds no images"),
        ("missing", 3, {}, "does not exist"),
        ("photos", 31, {}, "31 is more than the 30 images"),
        ("photos", "5,16", {}, "at least 32 images"),
        *(("photos", k, {}, "--k must be") for k in ("0", "-2", "2.5", "many", "1,2", "")),
        ("photos", 3, {"encoder": "runs/none"}, "is not a folder that exists"),
        ("photos", 3, {"method": "best"}, "--method must be"),
        ("photos", 3, {"batch_size": 0}, "--batch-size must be"),
        ("photos", 3, {"size": 32}, "works at 16 pixels"),
        ("photos", 3, {"max_pixels": 100}, "30 of 30 images cannot be read"),
    ],
)
def test_bad_input_is_named(source, k, options, message, photos, encoder, tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises((InputError, DataError), match=message):
        cluster(tmp_path / source, k, tmp_path / "out", **{"encoder": encoder} | options)
    assert not (tmp_path / "out/clusters.csv").exists()


def test_the_command_fails_in_one_line(photos, encoder, tmp_path):
    (ending,) = equipart("cluster", photos, "--k", 31, "--out", tmp_path / "out", "--encoder", encoder)
    assert (ending.status, ending.output) == (1, "error: --k 31 is more than the 30 images\n")


def test_a_missing_extra_gets_the_install_command(photos, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="pip install transformers"):
        cluster(photos, 3, tmp_path / "out")


def test_a_model_that_reads_text_is_refused(photos, tmp_path):
    pytest.importorskip("transformers").CLIPConfig().save_pretrained(tmp_path / "clip")
    with pytest.raises(InputError, match="it reads text"):
        cluster(photos, 3, tmp_path / "out", encoder=f"hf:{tmp_path / 'clip'}")


@pytest.mark.parametrize("name", ["clusters.csv", "summary.json", "embeddings.npy"])
def test_other_peoples_files_are_not_overwritten(name, photos, encoder, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="would be lost"):
        cluster(photos, 3, tmp_path, encoder=encoder)
    assert (tmp_path / name).read_text() == "mine"


def test_a_results_own_embeddings_cluster_alike_but_not_into_its_folder(photos, out, tmp_path):
    with pytest.raises(InputError, match="encoder would be lost"):
        cluster(out / "embeddings.npy", 3, out)
    shutil.rmtree(photos)
    cluster(out / "embeddings.npy", 3, tmp_path / "again")
    assert [*assigned(out / "clusters.csv").values()] == [*assigned(tmp_path / "again/clusters.csv").values()]


def test_a_batch_of_class_tokens_does_not_keep_the_other_tokens(photos):
    """Batches are held for seconds, and a view would be pickled with all that lies behind it."""
    encoder = build_encoder("timm:test_vit", size=32, depth=1, patch_size=4, qk_norm=True).eval()
    inputs, precision = open_inputs(photos, {}), precision_module.Precision.choose("fp32", torch.device("cpu"))
    (batch,) = embed(encoder, inputs, np.arange(4), precision, workers=0)
    assert batch.values.untyped_storage().nbytes() == 4 * encoder.dim * 4
