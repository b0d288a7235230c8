"""The commands `cluster`, `predict` and `export`. They live outside `clusters/`, whose import loads torch."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from equipart.errors import InputError

_READING, _SPEED = "Reading files", "Speed"
Source = Annotated[
    Path, Argument(help="A folder of images, a list of paths, an array of images, or an .npy of embeddings.")
]
Folder = Annotated[Path, Argument(metavar="DIR", help="A finished run, or the output of `cluster`.")]
ValueRange = Annotated[
    str | None,
    Option(
        help="Black and white in deep images: 0,4095 for 12 bits, or `image` for each one's own.",
        rich_help_panel=_READING,
    ),
]
BatchSize = Annotated[int | None, Option(help="Images at a time on each rank.", rich_help_panel=_SPEED)]
Device = Annotated[str, Option(help="auto, cpu or cuda.", rich_help_panel=_SPEED)]


def cluster(
    source: Source,
    k: Annotated[str, Option(help="The number of clusters; a list such as 5,10,20 to compare; or auto.")],
    out: Annotated[Path, Option(help="The folder for the results. Its embeddings and their settings are reused.")],
    encoder: Annotated[
        str | None, Option(help="A run's folder, timm:NAME or hf:NAME.", show_default="hf:facebook/dinov2-small")
    ] = None,
    head: Annotated[bool, Option(help="Cluster the output of a run's head, or else of its encoder.")] = True,
    size: Annotated[int | None, Option(help="Pixels a side, for a published encoder.", show_default="its own")] = None,
    method: Annotated[str, Option(help="auto, neighbours or kmeans.")] = "auto",
    seed: Annotated[int, Option(help="For the samples and the starts of k-means.")] = 0,
    labels: Annotated[
        bool | None,
        Option(
            "--labels/--no-labels",
            help="Score against the top folders.",
            show_default="if they look like classes",
            rich_help_panel=_READING,
        ),
    ] = None,
    background: Annotated[
        str | None, Option(help="The colour behind transparent pixels.", show_default="white", rich_help_panel=_READING)
    ] = None,
    value_range: ValueRange = None,
    max_pixels: Annotated[
        int | None, Option(help="Larger images are skipped.", show_default="600 million", rich_help_panel=_READING)
    ] = None,
    batch_size: BatchSize = None,
    precision: Annotated[
        str | None,
        Option(
            help="Of the encoder: fp32, bf16, fp16, or auto for bf16 where the hardware has it.",
            show_default="that of the stored embeddings, or else auto",
            rich_help_panel=_SPEED,
        ),
    ] = None,
    device: Device = "auto",
) -> None:
    """Cluster images with a pretrained or trained encoder, and write a report."""
    encoding: dict[str, Any] = {"encoder": encoder, "head": head, "size": size, "method": method, "seed": seed}
    reading = {"labels": labels, "background": background, "value_range": _range(value_range), "max_pixels": max_pixels}
    _call("cluster", source, k, out, **encoding, **reading, batch_size=batch_size, precision=precision, device=device)


def predict(
    folder: Folder,
    source: Source,
    out: Annotated[Path, Option(help="The CSV file to write.")],
    value_range: ValueRange = None,
    batch_size: BatchSize = None,
    device: Device = "auto",
) -> None:
    """Give new images the cluster numbers of an earlier result."""
    _call("predict", folder, source, out, value_range=_range(value_range), batch_size=batch_size, device=device)


def export(
    folder: Folder,
    format: Annotated[str, Option(help="encoder, onnx, or folders of links.")] = "encoder",
    out: Annotated[Path | None, Option(help="A new folder.", show_default="DIR/export/FORMAT")] = None,
    root: Annotated[Path | None, Option(help="Where the images are, if they have moved.")] = None,
) -> None:
    """Export the encoder for use without equipart, an ONNX model, or one folder of links per cluster."""
    _call("export", folder, format=format, out=out, root=root)


def _call(name: str, *arguments: Any, **options: Any) -> None:
    from equipart import clusters
    from equipart.distributed import destroy_process_group

    getattr(clusters, name)(*arguments, **options)
    destroy_process_group()


def _range(text: str | None) -> list[float] | str | None:
    if text in (None, "image"):
        return text
    try:
        black, white = map(float, str(text).strip("[]").split(","))
    except ValueError:
        raise InputError(f"--value-range must be two numbers such as 0,4095, or image; not {text}") from None
    return [black, white]
