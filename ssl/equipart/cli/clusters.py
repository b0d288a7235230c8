"""The commands `cluster`, `predict`, `similar`, `compare`, `select` and `export`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from equipart.common.allocator import lasting_imports
from equipart.errors import InputError, memory_advice

_MEMORY_ADVICE = {
    "cluster": "lower --size or --k, or choose a smaller --encoder",
    "predict": "lower --batch-size, or give fewer images at a time",
    "similar": "lower --batch-size",
    "compare": "compare results with fewer clusters",
    "select": "lower --batch-size",
    "export": "choose --format encoder or --format folders, which do not run the network",
}
# A source is taken as text, since a Path would mangle a URL.
_SOURCE_HELP = "A folder, a table of paths or ids, zip, tar or Parquet shards, a URL, an array, or embeddings."


def _reading(help: str, default: str | bool = True, *flags: str) -> Any:
    return Option(*flags, help=help, show_default=default, rich_help_panel="Reading files")


def _speed(help: str, default: str | bool = True) -> Any:
    return Option(help=help, show_default=default, rich_help_panel="Speed")


Folder = Annotated[Path, Argument(metavar="DIR", help="A finished run, or the output of `cluster`.")]
Root = Annotated[Path | None, _reading("Where the files are that a table names.", "beside it")]
ImageColumn = Annotated[str | None, _reading("Of several columns or WebDataset fields of images, the one to use.")]
ValueRange = Annotated[
    str | None,
    _reading(
        "Black and white in deep images: such as 0,4095; `image` for each one's own; or `source` to measure.",
        "as stored, or else source",
    ),
]
Bands = Annotated[
    str | None,
    _reading(
        "The bands to read: all, or their numbers from 0, such as 3,2,1.", "as stored, or else what a viewer shows"
    ),
]
MovedSource = Annotated[str | None, _reading("The source of DIR, if it has moved.", "as stored")]
MovedRoot = Annotated[Path | None, _reading("Where the files are that a table names.", "as stored")]
BatchSize = Annotated[int | None, _speed("Images at a time on each rank.")]
Device = Annotated[str, _speed("auto, cpu or cuda.")]


def cluster(
    source: Annotated[str | None, Argument(help=_SOURCE_HELP, show_default="that of --within")] = None,
    *,
    k: Annotated[str, Option(help="The number of clusters; a list such as 5,10,20 to compare; or auto.")],
    out: Annotated[Path, Option(help="The folder for the results. Its embeddings and their settings are reused.")],
    encoder: Annotated[
        list[str] | None,
        Option(
            help="A run's folder, timm:NAME or hf:NAME. Repeat it to add others, which are used where they help.",
            show_default="hf:facebook/dinov2-small",
        ),
    ] = None,
    head: Annotated[bool, Option(help="Cluster the output of a run's head, or else of its encoder.")] = True,
    size: Annotated[
        list[int] | None,
        Option(help="Pixels a side, for published encoders: once, or once for each.", show_default="its own"),
    ] = None,
    method: Annotated[str, Option(help="auto, neighbours or kmeans.")] = "auto",
    metric: Annotated[
        str, Option(help="For embeddings: cosine, euclidean, or auto for euclidean with up to ten dimensions.")
    ] = "auto",
    seed: Annotated[int, Option(help="For the samples and the starts of k-means.")] = 0,
    fresh: Annotated[
        bool,
        Option("--fresh", help="Read and fit anew. By default, the clusters in --out keep their numbers."),
    ] = False,
    within: Annotated[
        str | None, Option(metavar="DIR:CLUSTER", help="Split one cluster of an earlier result, by number or name.")
    ] = None,
    duplicate_threshold: Annotated[
        float | None,
        Option(help="The similarity of near-duplicates, from 0.5 to 1.", show_default="0.8, or 0.9 without pictures"),
    ] = None,
    root: Root = None,
    image_column: ImageColumn = None,
    labels: Annotated[
        bool | None, _reading("Score against the top folders.", "if they look like classes", "--labels/--no-labels")
    ] = None,
    background: Annotated[
        str | None, _reading("The colour behind transparent pixels.", "white, or grey behind a white figure")
    ] = None,
    value_range: ValueRange = None,
    bands: Bands = None,
    max_pixels: Annotated[int | None, _reading("Larger images are skipped.", "600 million")] = None,
    suffixes: Annotated[
        str | None, _reading("Read only such files, as in jpg,png; or all.", "as stored, or else all")
    ] = None,
    batch_size: BatchSize = None,
    precision: Annotated[
        str | None,
        _speed(
            "Of the encoder: fp32, bf16, fp16, or auto for bf16 where the hardware has it.",
            "that of the stored embeddings, or else auto",
        ),
    ] = None,
    device: Device = "auto",
) -> None:
    """Cluster images with a pretrained or trained encoder, and write a report."""
    _call("cluster", locals(), value_range=_parse_range(value_range), suffixes=suffixes and suffixes.split(","))


def predict(
    folder: Folder,
    source: Annotated[str, Argument(help=_SOURCE_HELP)],
    out: Annotated[Path | None, Option(help="The CSV file to write. It may be left out with --report.")] = None,
    report: Annotated[
        Path | None, Option(help="An HTML file to write, which shows the images in their clusters.")
    ] = None,
    root: Root = None,
    image_column: ImageColumn = None,
    value_range: ValueRange = None,
    bands: Bands = None,
    batch_size: BatchSize = None,
    device: Device = "auto",
) -> None:
    """Give new images the cluster numbers of an earlier result, and find those of a new kind."""
    if out is None and report is None:
        raise InputError("give --out FILE.csv for the tables, --report FILE.html for a page, or both")
    _call("predict", locals(), value_range=_parse_range(value_range), return_rows=False)


def select(
    folder: Folder,
    n: Annotated[int, Option(help="The number of images to draw.")],
    out: Annotated[Path, Option(help="The CSV file to write. It serves as a source, also in data.root.")],
    seed: Annotated[int, Option(help="For k-means and the draw.")] = 0,
    source: MovedSource = None,
    root: MovedRoot = None,
    batch_size: BatchSize = None,
    device: Device = "auto",
) -> None:
    """Draw a subset of the training images that is even over concepts, without near-duplicates."""
    _call("select", locals())


def similar(
    folder: Folder,
    image: Annotated[str, Argument(help="A file, or an id in DIR's clusters.csv.")],
    n: Annotated[int, Option(help="The number of images to list.")] = 10,
    source: MovedSource = None,
    root: MovedRoot = None,
    batch_size: BatchSize = None,
    device: Device = "auto",
) -> None:
    """Print the images of a result that are most like one image, as CSV with the nearest first."""
    with redirect_stdout(sys.stderr):
        found = _call("similar", locals())
    if found is not None:
        from equipart.clusters.folder.tables import write_rows

        write_rows(sys.stdout, ("id", "similarity"), (row.values() for row in found))
        sys.stdout.flush()  # Here, where Typer ends quietly if the pipe is closed.


def compare(
    first: Folder,
    second: Annotated[Path, Argument(metavar="DIR", help="Another, with some of the same images.")],
    out: Annotated[Path | None, Option(help="A CSV file for the images that moved.")] = None,
    labels: Annotated[
        Path | None, Option(help="A table of id,name to score against.", show_default="labels.csv of both")
    ] = None,
    source: MovedSource = None,
    root: MovedRoot = None,
) -> None:
    """Say how far two results agree, which images moved, and which result is better where labels can tell."""
    _call("compare", locals())


def export(
    folder: Folder,
    format: Annotated[str, Option(help="encoder, onnx, or folders of links.")] = "encoder",
    out: Annotated[Path | None, Option(help="A new folder.", show_default="DIR/export/FORMAT")] = None,
    root: Annotated[Path | None, Option(help="Where the images are, if they have moved.")] = None,
) -> None:
    """Export the encoder for use without equipart, an ONNX model, or one folder of links per cluster."""
    _call("export", locals())


def _call(name: str, flags: dict[str, Any], **parsed: Any) -> Any:
    """Call the function `name` of `equipart.clusters`, whose keywords are the `flags`. Only rank 0 gets its result."""
    with lasting_imports():  # They load torch.
        from equipart import clusters
        from equipart.distributed import destroy_process_group, get_rank

    with memory_advice(_MEMORY_ADVICE[name]):
        result = getattr(clusters, name)(**flags | parsed)
    is_first = get_rank() == 0
    destroy_process_group()
    return result if is_first else None


def _parse_range(text: str | None) -> list[float] | str | None:
    if text in (None, "image", "source"):
        return text
    try:
        black, white = map(float, str(text).strip("[]").split(","))
    except ValueError:
        raise InputError(f"--value-range must be two numbers such as 0,4095, image or source; not {text}") from None
    return [black, white]
