"""Writes a self-contained HTML page without scripts, and its charts and tables as files."""

import base64
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import jinja2
import numpy as np

from tfcommon.files import make_staging_directory, require_writable
from tfcommon.io.writer import encode_png
from tfcommon.outputs.manifest import Manifest, OutputConflictError, StagedOutput, open_manifest
from tfcommon.reports import charts
from tfcommon.reports.elements import (
    Chart,
    ImageStrip,
    IntervalCell,
    Section,
    Table,
    format_value,
    is_defined,
)
from tfcommon.reports.recognition import find_page_files, get_files_directory
from tfcommon.tables.csv_files import write_csv

_MAX_HTML_ROWS = 200
_REPORT_NAMES = ("report.html", *(f"report-{number}.html" for number in range(2, 10)))
_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff;
  max-width: 1380px; margin: 2em auto; padding: 0 1em }
h2 { border-bottom: 1px solid #ccd; margin-top: 1.6em }
p { max-width: 52em }
.parts { display: flex; flex-wrap: wrap; gap: 1em 1.6em; align-items: flex-start }
figure { margin: 0; max-width: 100% }
figcaption { font-weight: 600; margin-bottom: .3em }
img { max-width: 100% }
.rows { max-height: 44em; overflow: auto }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .25em .6em; border-bottom: 1px solid #e3e6ec; text-align: right }
small { display: block; color: #566; white-space: nowrap }
th { position: sticky; top: 0; background: #f2f4f8 }
th:first-child, td:first-child { text-align: left }
.image-strip { font-size: 12px; overflow-wrap: anywhere }
.image-strip img { width: 100% }
</style>
<h1>{{ title }}</h1>
<p>Research software, not a medical device. Each chart and table is also a file in
{{- " " ~ files_directory }}.</p>
{% for section in sections %}
<h2>{{ section.title }}</h2>
<p>{{ section.text }}</p>
<div class="parts">
{% for part in section.parts %}
{% if part.rows is defined %}
<figure><figcaption>{{ part.title }}
{%- if part.rows|length > max_rows %} (the first {{ max_rows }}){% endif %}</figcaption>
<div class="rows"><table>
<tr>{% for name in part.header %}<th>{{ name }}</th>{% endfor %}</tr>
{% for row in part.rows[:max_rows] %}
<tr>{% for cell in row %}<td>
{%- if cell.interval is defined %}
{{ format_value(cell.value) }} <small>{{ cell.interval_text }}</small>
{%- else %}{{ format_value(cell) }}{% endif %}</td>{% endfor %}</tr>
{% endfor %}
</table></div></figure>
{% elif part.pixels is defined %}
<figure class="image-strip" style="width: {{ 180 if part.tiles == 1 else 165 * part.tiles }}px">
<img src="{{ make_data_uri(part) }}" alt="">{{ part.caption }}</figure>
{% else %}
<figure><img src="{{ make_data_uri(part) }}" alt="{{ part.title }}" width="440"></figure>
{% endif %}
{% endfor %}
</div>
{% endfor %}
</html>
"""


def require_replaceable_page(path: Path) -> None:
    """Raises `InputError` if `write_page` would replace anything but its unmodified earlier output.

    The names of the charts and tables are not known yet, so without an earlier page, any SVG or
    CSV file in `<stem>_files` is refused.
    """
    require_writable(path.parent)
    files_directory = get_files_directory(path)
    with open_manifest(path.parent) as manifest:
        key = _adopt_page(manifest, path)
        names = [path.name]
        if key not in manifest.outputs:
            files = [*files_directory.glob("*.svg"), *files_directory.glob("*.csv")]
            names += [f"{files_directory.name}/{file.name}" for file in files]
        manifest.require_directory(files_directory.name)
        manifest.require_replaceable([key], names)


def write_run_report(directory: Path, title: str, sections: Sequence[Section]) -> None:
    """Writes `report.html` or, if the user has modified that one, `report-2.html` and so on.

    A command has already updated the run when it writes the report, so a conflict is no error.
    """
    logger, conflicts = logging.getLogger(__name__), []
    for name in _REPORT_NAMES:
        try:
            write_page(directory / name, title, sections)
        except OutputConflictError as error:
            conflicts.append(error.problem)
            continue
        if conflicts:
            logger.warning("%s. The current report is %s.", conflicts[0], directory / name)
        return
    logger.warning("%s. The report is not updated.", conflicts[0])


def find_run_report(directory: Path) -> Path:
    """Returns the page that `write_run_report` wrote, if called before the user edits another."""
    pages = [directory / name for name in _REPORT_NAMES]
    return max(
        filter(Path.is_file, pages), key=lambda page: page.stat().st_mtime_ns, default=pages[0]
    )


def write_page(path: Path, title: str, sections: Sequence[Section]) -> None:
    """Writes `path`, and each chart and table into `<its stem>_files`, in place of earlier ones.

    Raises:
        OutputConflictError: If that would replace or delete any other file. Nothing is changed.
    """
    with make_staging_directory(path.parent) as staged:
        _render_page(staged / path.name, title, sections)
        files = sorted(get_files_directory(staged / path.name).iterdir())
        names = [*(file.relative_to(staged).as_posix() for file in files), path.name]
        with open_manifest(path.parent) as manifest:
            key = _adopt_page(manifest, path, names)
            manifest.replace_outputs([StagedOutput.from_files(key, staged, names)])


def remove_run_reports(directory: Path) -> None:
    """Deletes the run's reports with their charts and tables, except those the user modified."""
    for page in (directory / name for name in _REPORT_NAMES):
        if page.exists():
            with suppress(OutputConflictError), open_manifest(directory) as manifest:
                manifest.replace_outputs([], [_adopt_page(manifest, page)])


def _adopt_page(manifest: Manifest, path: Path, new_names: Sequence[str] = ()) -> str:
    """Returns the page's key in `manifest`, to which an unrecorded earlier page is added."""
    key = f"page:{path.name}"
    if key not in manifest.outputs:
        manifest.adopt_files(key, find_page_files(path, new_names))
    return key


def _render_page(path: Path, title: str, sections: Sequence[Section]) -> None:
    files_directory, parts = (
        get_files_directory(path),
        [part for section in sections for part in section.parts],
    )
    svg_by_name = {
        part.name: charts.render_chart(part) for part in parts if isinstance(part, Chart)
    }
    files_directory.mkdir()
    for name, svg in svg_by_name.items():
        (files_directory / f"{name}.svg").write_bytes(svg)
    for part in parts:
        if not isinstance(part, ImageStrip):
            header, *rows = (
                _iterate_chart_rows(part) if isinstance(part, Chart) else _iterate_table_rows(part)
            )
            with write_csv(
                files_directory / f"{part.name}.csv", list(map(str, header))
            ) as write_row:
                for row in rows:
                    write_row(cell if is_defined(cell) else "" for cell in row)

    def make_data_uri(part: Chart | ImageStrip) -> str:
        subtype, data = (
            ("svg+xml", svg_by_name[part.name])
            if isinstance(part, Chart)
            else ("png", encode_png(part.pixels))
        )
        return f"data:image/{subtype};base64,{base64.b64encode(data).decode()}"

    template = jinja2.Template(_TEMPLATE, autoescape=True, trim_blocks=True)
    text = template.render(
        title=title,
        sections=sections,
        files_directory=files_directory.name,
        max_rows=_MAX_HTML_ROWS,
        format_value=format_value,
        make_data_uri=make_data_uri,
    )
    path.write_text(text, encoding="utf-8", errors="backslashreplace")
    if any(isinstance(part, ImageStrip) for part in parts):
        # The images are patient data, so only the owner may read the page.
        path.chmod(0o600)


def _iterate_chart_rows(chart: Chart) -> Iterator[Sequence[object]]:
    yield ["series", chart.x_label, chart.y_label, *filter(None, [chart.colorbar_label])]
    for series in chart.series:
        columns = [series.x, series.y]
        if series.color_values is not None:
            columns.append(series.color_values)
        names = series.names or [series.label] * len(series.x)
        yield from zip(
            names, *(np.array(column, float).tolist() for column in columns), strict=True
        )


def _iterate_table_rows(table: Table) -> Iterator[Sequence[object]]:
    interval_columns = {
        index
        for row in table.rows
        for index, cell in enumerate(row)
        if isinstance(cell, IntervalCell)
    }
    header = []
    for index, name in enumerate(table.header):
        header.append(name)
        if index in interval_columns:
            header += [f"{name} low", f"{name} high"]
    yield header
    for row in table.rows:
        cells: list[object] = []
        for index, cell in enumerate(row):
            if isinstance(cell, IntervalCell):
                cells += [cell.value, *cell.interval]
            elif index in interval_columns:
                cells += [cell, None, None]
            else:
                cells.append(cell)
        yield cells
