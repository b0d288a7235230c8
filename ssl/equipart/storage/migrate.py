"""Every rule about format 1. The functions that open a file call these, so that readers know only format 2.

Opening a file never rewrites it: a folder of format 1 changes only when a command replaces its results. Names and
numbers are spelt out here, since they stay those of format 1 whatever becomes of the rest of the code.
"""

import copy
import hashlib
import json
import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from equipart.common.console import warn
from equipart.common.nested import map_texts
from equipart.storage.files import atomic, checksum

if TYPE_CHECKING:  # `equipart status` must not wait for these, so functions import them late.
    import numpy as np
    from torch import Tensor

    from equipart_data import Images

Record = dict[str, Any]
Tensors = dict[str, "Tensor"]

# Folders

FORMAT_1_STAGING = ".staging"  # where a kill may have left results half moved
_TENSOR_FILES = ("model.safetensors", "encoder.safetensors", "baseline.safetensors", "name_history.safetensors")


def read_format_1_checksums(folder: Path) -> dict[str, list[str]]:
    """Format 1 has no manifest, but may have a record beside each file that it wrote."""
    records = folder.glob(".equipart/*.crc32")
    return {path.stem: path.read_text(encoding="ascii", errors="replace").split() for path in records}


def infer_checksums(folder: Path, name: str) -> dict[str, list[str]]:
    """For a command that is about to write `name`, of which there is no checksum: those of the files that must be ours.

    The first release kept none, and a copy may have lost them. Only the job that replaces the summary may take over the
    files beside it, since it has checked them. Tables and the report are left out, as they may have been edited.
    """
    telling_key = {"summary.json": "status", "job.json": "config", "eval.json": "step"}.get(name)
    record = _read_json(folder / name) if telling_key else {}
    if telling_key not in record:
        return {}
    names = [name]
    if name == "summary.json":
        names += [each for each in _TENSOR_FILES if _is_our_tensor_file(folder / each)]
        if record.get("kind") != "clusters":
            names.append("config.yaml")
        elif record.get("encoder") and has_format_1_embeddings(folder):
            names.append("embeddings.npy")
    return {each: [checksum(folder / each)] for each in names if (folder / each).is_file()}


def _read_json(path: Path) -> Record:
    """Empty unless it is a record of ours."""
    with suppress(OSError, ValueError):
        record = json.loads(path.read_bytes())
        if isinstance(record, dict) and record.get("version") in (1, 2):
            return record
    return {}


def _is_our_tensor_file(path: Path) -> bool:
    from safetensors import SafetensorError, safe_open

    with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
        return {"kind", "checksum"} <= (file.metadata() or {}).keys()
    return False


# JSON records

_GROUPS = ("data", "views", "augment", "encoder", "method", "optim", "preset", "experiment", "logger")


def upgrade_record(name: str, record: Record) -> Record:
    """The `record` in the file `name`. Its reader checks it afterwards, so it may be damaged."""
    record = map_texts(_without_password, record)
    if name == "summary.json":
        record.pop("weights", None)  # It followed the order of the tensors. The model's `fitted` has the right one.
    elif name == "eval.json":
        record.setdefault("data", None)
    elif name == "job.json":
        _upgrade_job(record)
    return record


def _upgrade_job(job: Record) -> None:
    """The first release stored only the overrides, not which settings were asked for and which options chosen."""
    if isinstance(job.get("config"), dict):
        job["config"] = upgrade_config_texts(job["config"])
    overrides = job["overrides"] if isinstance(job.get("overrides"), dict) else {}
    for key, value in overrides.items():
        if isinstance(value, str) and "\\://" in value:  # a URL in Hydra's grammar, with its password
            overrides[key] = _without_password(value.replace("\\:", ":"))
    asked = {key.lstrip("+~"): value for key, value in overrides.items()}
    if job.get("asked") is None:
        job["asked"] = sorted(asked)
    if not job.get("choices"):
        job["choices"] = {"experiment": None, "optim": None} | {key: asked[key] for key in _GROUPS if key in asked}


def _without_password(text: str) -> str:
    """URLs were stored with their passwords. One is still used, unless another has been typed since."""
    if "://" not in text or not {"@", "?"} & set(text):
        return text
    from equipart_data.sources.locations import hide_credentials, with_credentials, without_credentials

    public = hide_credentials(text)
    return without_credentials(text) if with_credentials(public) == public else public


# Configs. They have no version, so these rules see all of them, and leave one of format 2 as it is.

_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
)
_LOADERS_MODULE = re.compile(r"^equipart_data(?:\.\w+)+[.:](?=load_\w+$|open_source$)")


def upgrade_config_texts(config: Record) -> Record:
    """Without passwords, and with the public name of a loader that was named by its module, which may have moved."""
    config = map_texts(_without_password, config)
    if isinstance(data := config.get("data"), dict) and isinstance(data.get("_target_"), str):
        data["_target_"] = _LOADERS_MODULE.sub("equipart_data.", data["_target_"])
    return config


def upgrade_config(config: Record) -> Record:
    """For a run to go on with. The options for reading that it lacks take the values that give the old behaviour."""
    data = config.get("data")
    if not isinstance(data, dict):
        return config
    earlier: Record = {}
    if data.get("_target_") in ("equipart_data.load_folder", "equipart_data.open_source"):
        # no HEIC or DICOM files, and each type of pixel over its whole range
        earlier = {"value_range": None, "suffixes": list(_SUFFIXES), "background": "white"}
    elif data.get("_target_") == "equipart_data.load_arrays":
        earlier = {"value_range": None}
    return config | {"data": data | {key: value for key, value in earlier.items() if key not in data}}


# Tensor files

_HEADER_DEFAULTS: dict[str, Record] = {
    "checkpoint": {"encoder": None, "config": None, "summary": {}, "metrics_lines": 0},
    "cluster model": {"reading": {}, "fitted": {}, "head": None, "blend": None, "projection": None},
}


def upgrade_header(kind: str, header: Record) -> Record:
    """Add the entries that a tensor file of this `kind` may lack."""
    header = copy.deepcopy(_HEADER_DEFAULTS.get(kind, {})) | header
    if kind == "checkpoint":
        header["summary"] = map_texts(_without_password, header["summary"])
    return header


def upgrade_tensors(path: Path, kind: str, tensors: Tensors, header: Record) -> None:
    """Change the content of the file at `path` in place, after `upgrade_header`."""
    if kind == "checkpoint":
        _upgrade_health(tensors)
    elif kind == "encoder":
        _upgrade_inception(tensors, header["architecture"], prefix="")
    elif kind == "cluster model":
        _upgrade_outliers(tensors, header)
        if header["architecture"]:
            _upgrade_inception(tensors, header["architecture"], prefix="encoder.")
        _upgrade_fitted(path.parent, tensors, header)
    elif kind == "image record":
        _upgrade_image_record(tensors, header)


def _upgrade_health(tensors: Tensors) -> None:
    """One figure stood in place of the windows of matching scores, which start empty."""
    import torch

    if tensors.pop("health.first_agreement", None) is not None:
        tensors["health.matching.start"] = torch.full((256,), -1.0)
        tensors["health.matching.latest"] = torch.full((1024,), -1.0)
        tensors["health.matching.counts"] = torch.zeros(2, dtype=torch.long)


def _upgrade_image_record(tensors: Tensors, header: Record) -> None:
    """Format 1 kept a plain CRC-32 of each file, and of any other image one of its pixels."""
    import numpy as np
    import torch

    from equipart_data.identity import UNKNOWN, Parts
    from equipart_data.manifest import Manifest

    old = {name: tensor.numpy() for name, tensor in tensors.items()}
    ids, outline = (
        json.loads(zlib.decompress(old[name].tobytes())) if name in old else None for name in ("ids", "outline")
    )
    sizes, checksums, parts = old["sizes"], old["checksums"], None
    if ids is not None:
        parts = Parts("file", ids)
        checksums = np.where(checksums == UNKNOWN, UNKNOWN, sizes.clip(0) << 32 | checksums)
    elif outline is not None:
        counts, shard_checksums = map(list, zip(*outline["shards"].values(), strict=True))
        parts = Parts("shard", list(outline["shards"]), counts, shard_checksums, outline["block_sizes"])
    manifest = Manifest(
        header["count"], header["fingerprint"], parts, old["sample"], checksums, sizes, is_of_pixels=ids is None
    )
    tensors.clear()
    tensors.update({name: torch.from_numpy(array) for name, array in manifest.to_arrays().items()})


def _upgrade_outliers(tensors: Tensors, header: Record) -> None:
    """A model has no outlier scores, or scores by the distance to the cluster's mean alone."""
    if (means := tensors.get("outlier_means")) is not None:
        tensors |= {"outlier_references": means[:0], "outlier_reaches": means.new_zeros(0)}
        tensors |= {"outlier_spreads": means.new_zeros(len(means))}
        header |= {"outlier_typical_reach": 1, "outlier_radius": 0, "outlier_defects": []}


def _upgrade_fitted(folder: Path, tensors: Tensors, header: Record) -> None:
    """The settings of the fit may be in the summary alone. Their checksum of the weights depended on the order."""
    import torch

    summary = _read_json(folder / "summary.json")
    if not header["fitted"] and summary.get("kind") == "clusters":
        keys = ("encoder", "weights", "size", "head", "within", "method", "seed")
        header["fitted"] = {key: summary[key] for key in keys if key in summary}
    if "weights" in header["fitted"]:
        weights = (tensor for name, tensor in tensors.items() if name.startswith("encoder."))
        total = sum(zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data) for tensor in weights)
        header["fitted"] |= {
            "weights": f"{total % 2**32:08x}",
            "crop_fraction": header["preprocessing"]["crop_fraction"],
        }


# Encoders


def _upgrade_inception(tensors: Tensors, architecture: Record, prefix: str) -> None:
    """Files kept the auxiliary classifiers, and left out the `transform_input` that published weights turn on."""
    if architecture["name"] not in ("googlenet", "inception_v3"):
        return
    variances = [each for name, each in tensors.items() if name.startswith(prefix) and name.endswith("running_var")]
    # No run could train with the auxiliary classifiers on. So if they are on, used statistics are published ones.
    is_published = "aux_logits" not in architecture["options"] and any(bool((each != 1).any()) for each in variances)
    architecture["options"].setdefault("transform_input", is_published)
    for name in list(tensors):
        if name.startswith((f"{prefix}aux1.", f"{prefix}aux2.", f"{prefix}AuxLogits.")):
            del tensors[name]


def build_format_1_encoder(build: Callable[..., Any], node: Record, weights: Tensors) -> Any:
    """The encoder of a run whose checkpoint has these `weights`, and does not describe it.

    `build` makes one from `node`, the config's section `encoder`, but with today's defaults.
    """
    name = node.get("name", "")
    options: Record = {"pooling": "tokens"} if name.startswith("hf:") else {}
    if name.startswith("timm:"):  # None asks for timm's own default.
        options = {key: None for key in ("num_heads", "global_pool", "act_layer") if key not in node}
    if node.get("weights") is not None and not Path(node["weights"]).exists():
        warn(f"{node['weights']} is gone, so images are normalised as is usual for this encoder")
        has_small_stem = "layer1.0.conv1.weight" in weights and weights["conv1.weight"].shape[-1] == 3
        options |= {"weights": None, "pretrained": False, "small_stem": has_small_stem}
    encoder = build(**options)

    earlier: Record = {"crop_fraction": encoder.published_crop if encoder.preprocessing.size > 96 else 1.0}
    if re.fullmatch(r"timm:vit_[a-z0-9]+_patch\d+_\d+", name):
        earlier |= {key: encoder.backbone.pretrained_cfg[key] for key in ("mean", "std")}
    elif name == "efficientnet_v2_l":
        earlier |= {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    encoder.preprocessing = replace(encoder.preprocessing, **earlier)
    return encoder


# Embeddings


def has_format_1_embeddings(folder: Path) -> bool:
    """Whether `embeddings.npy` has our keys. The first release, if killed, left it with nothing to vouch for it."""
    return _read_keyed_embeddings(folder / "embeddings.npy") is not None


def read_format_1_embeddings(
    folder: Path,
    splits: Sequence["Images"],
    description: dict[str, Any],
    weights: Mapping[str, "Tensor"],
    reading: dict[str, Any],
    precisions: Sequence[str],
    *,
    keep_unused: bool,
) -> Iterator[tuple[str, "np.ndarray", "np.ndarray"]]:
    """For each keyed file in `folder` and each precision: its features [M, D], and where each image is [N], or -1.

    With `keep_unused`, an `embeddings.npy` that holds others too is copied to `earlier_embeddings/`, as format 1 did.
    """
    import numpy as np
    import torch

    from equipart_data.identity import hash64, look_up

    current = folder / "embeddings.npy"
    paths = [current, *sorted(folder.glob("earlier_embeddings/*.npy"))]
    files = {path: stored for path in paths if (stored := _read_keyed_embeddings(path)) is not None}
    if not files:
        return
    since = min(path.stat().st_mtime_ns for path in files)
    versions = [version for images in splits for version in _untouched_versions(images, since)]
    network = {key: description[key] for key in ("architecture", "preprocessing")}
    dtypes = {"fp32": "torch.float32", "bf16": "torch.bfloat16", "fp16": "torch.float16"}

    unused = files[current][1] if current in files else np.empty(0, np.int64)
    for precision in precisions if versions else ():
        settings = reading | {"precision": dtypes[precision]}
        digest = hashlib.sha256(json.dumps([network, settings], sort_keys=True).encode())
        for tensor in weights.values():
            digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
        fingerprint = digest.hexdigest()[:16]
        wanted = np.array([hash64(f"{fingerprint} {version}") for version in versions], np.int64)
        unused = np.setdiff1d(unused, wanted)
        for matrix, keys, intact in files.values():
            yield precision, matrix, look_up(keys, intact, wanted, -1)

    if keep_unused and len(unused):
        kept = folder / "earlier_embeddings" / f"{hashlib.sha256(files[current][1].tobytes()).hexdigest()[:16]}.npy"
        kept.parent.mkdir(exist_ok=True)
        with atomic(kept) as partial:
            shutil.copy2(current, partial)  # with its time, which tells the images that have been touched since


def _read_keyed_embeddings(path: Path) -> tuple["np.ndarray", "np.ndarray", "np.ndarray"] | None:
    """The features [M, D], and the keys [I] and positions [I] of the intact ones. None for any other file.

    The file holds three arrays: the features, their keys and, except in the first release, their checksums.
    """
    import numpy as np

    try:
        matrix = np.load(path, mmap_mode="r")
        with path.open("rb") as file:
            file.seek(matrix.offset + matrix.nbytes)
            keys = np.load(file)["equipart_key_v1"].view(np.int64).reshape(len(matrix))
            checksums = np.load(file)["equipart_crc32"].reshape(len(matrix)) if file.peek(1) else None
    except Exception:  # NumPy raises many types for a damaged file.
        return None
    if checksums is not None:
        is_intact = np.fromiter(map(zlib.crc32, matrix), "<u4") == checksums
    else:  # No row was stored that is zero or not finite. The damage that made one may reach into its neighbours.
        largest = np.fromiter((np.abs(row).max() for row in matrix), float)
        is_usable = np.pad(np.isfinite(largest) & (largest > 0), 1, constant_values=True)
        is_intact = is_usable[:-2] & is_usable[1:-1] & is_usable[2:]
    return matrix, keys[is_intact], np.flatnonzero(is_intact)


def _untouched_versions(images: "Images", since: int) -> Iterator[str]:
    """Format 1 knew a file by its path, size and time. Those hold if nothing has touched it after the time `since`."""
    from equipart_data.images import FetchedImages

    whole = images.fingerprint() if images.path(0) is None and not isinstance(images, FetchedImages) else None
    for index, name in enumerate(images.ids):
        version = f"{whole} {name}" if whole else ""
        with suppress(OSError):
            if (path := images.path(index)) and (status := path.stat()).st_ctime_ns <= since:
                version = f"{path} {status.st_size} {status.st_mtime_ns}"
        yield version
