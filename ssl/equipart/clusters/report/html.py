"""Renders the page. The scripts in `page/` draw it."""

from collections.abc import Mapping
from pathlib import Path

import jinja2

from equipart.clusters.fit.choose_k import Choice
from equipart.clusters.names import Names
from equipart.clusters.report.page_data import page_data, search_index
from equipart.clusters.report.selection import select_images
from equipart.clusters.result import Result
from equipart.common.files import write_text

_SKIPPED_ROWS = 500

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("equipart.clusters.report", "page"), autoescape=True, undefined=jinja2.StrictUndefined
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def write_report(
    path: Path,
    result: Result,
    names: Names,
    *,
    title: str,
    facts: Mapping[str, str],
    scores: Mapping[str, float],
    choice: Choice | None,
) -> None:
    selection = select_images(result)
    page = _TEMPLATES.get_template("report.html").render(
        result=result,
        title=title,
        facts=facts,
        scores=scores,
        choice=choice,
        data=page_data(result, selection, names),
        index=search_index(result, selection),
        noun=result.inputs.noun,
        num_outliers=int(result.is_outlier.sum()),
        copies=sum(len(group) - 1 for group in result.duplicates.groups),
        skipped=result.skipped[:_SKIPPED_ROWS],
    )
    write_text(path, page.encode(errors="replace").decode())  # A file's name need not be valid UTF-8.
