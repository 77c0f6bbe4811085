"""Detects a long table that grades several findings, which must not be merged into one scale."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import permutations

from tfaddle.data.grades import normalize_label
from tfcommon.errors import InputError, format_quoted, format_rows
from tfcommon.progress import Progress
from tfcommon.tables.reader import ParsedTable, Row, fold_name, split_header

# A column's cells by row number.
type Column = Mapping[int, str]

_FINDING_HEADER = re.compile(
    r"(\w+ )?(finding|feature|task(?! id)|attribute|criterion|question)( (name|type|code|id))?"
    r"|(label|score|grade) (name|type)"
)
# Headers of what distinguishes repeat readings: an occasion, a remark, or an unnamed rater.
_REPEAT_HEADER = re.compile(
    r"\b(session|sitting|round|pass|(re)?read(ing)?|repeat|repetition|replicate|retest|attempt"
    r"|trial|occasion|phase|batch|run|version|order|row|date(time)?|time(stamp|point)?|day|week"
    r"|month|created|updated|comment|note|remark|reason|status|confidence|workstation|rater|reader"
    r"|annotator|observer|grader|reviewer|radiologist|doctor|expert|worker|user(name)?)s?\b"
)
_REPEAT_VALUE = re.compile(
    r"\b(first|second|third|initial|original|final|repeat|re-?read|retest|before|after|pre|post"
    r"|morning|afternoon|evening|am|pm|true|false|yes|no)$"
    r"|\b(session|round|read|reading|pass)\b|\d[-/.:]\d+[-/.:]\d|\b(19|20)\d\d\b"
)
_MAX_FINDING_COUNT = 50
_MIN_EXPLAINED_FRACTION = 0.9
_MIN_SPLIT_FRACTION = 0.05
# A label that is expected this often is absent by chance with probability exp(-5), or 0.7%.
_MIN_EXPECTED_COUNT = 5


def refuse_multiple_findings(
    table: ParsedTable, graded_rows: Sequence[Row], progress: Progress
) -> None:
    """Raises `InputError` if a column without a role says which finding each label grades.

    Such a column has few distinct values, and either a header that means "finding", or different
    values wherever one rater gives one image different labels.
    """
    headers = {i: " ".join(split_header(header)) for i, header in table.unused_headers.items()}
    by_header = [index for index in headers if _FINDING_HEADER.fullmatch(headers[index])]
    candidates = [
        i for i in headers if i not in by_header and not _REPEAT_HEADER.search(headers[i])
    ]
    if not by_header and not candidates:
        return
    labels = {
        label: normalize_label(label) for label in {row.cells["label"] for row in graded_rows}
    }
    groups = _group_by_rater_and_image(graded_rows)
    conflicts = [group for group in groups if len({labels[r.cells["label"]] for r in group}) > 1]
    conflict_rows = {row.number for group in conflicts for row in group}
    by_data = [
        index
        for index, column in table.read_columns(
            candidates if conflicts else [], conflict_rows
        ).items()
        if len(_find_split_groups(conflicts, column)) >= _MIN_EXPLAINED_FRACTION * len(conflicts)
    ]
    for index, column in table.read_columns([*by_header, *by_data]).items():
        label_counts: dict[str, Counter[float | str]] = defaultdict(Counter)
        for row in graded_rows:
            if value := fold_name(column[row.number]):
                label_counts[value][labels[row.cells["label"]]] += 1
        if not _has_recurring_values(label_counts.values()):
            continue
        split_groups = _find_split_groups(groups, column)
        values = format_quoted(
            filter(None, (column[row.number] for row in graded_rows)), max_count=5
        )
        description = f'the column "{table.unused_headers[index]}" ({values})'
        if index in by_header and split_groups:
            raise _build_error(table, split_groups, description)
        if _is_metadata(label_counts.values(), len(graded_rows)):
            continue
        if index in by_header or _indicates_findings(label_counts, len(split_groups), len(groups)):
            raise _build_error(table, split_groups, description)
        progress.note(
            f"{table.path}: rows that differ in {description} are kept as repeat readings. "
            "If they grade different findings, keep the rows of one finding."
        )


def _indicates_findings(
    label_counts: Mapping[str, Counter], split_count: int, group_count: int
) -> bool:
    """Whether the values of a column that separates conflicting labels look like findings.

    Args:
        label_counts: The frequency of each label, by the column's value.
        split_count: How many of the `group_count` pairs of rater and image have several values.
    """
    if all(map(_REPEAT_VALUE.search, label_counts)):
        return False
    is_systematic = split_count >= _MIN_SPLIT_FRACTION * group_count
    if is_systematic and not _is_numbering(label_counts):
        return True
    # Any column that correlates with the label can separate a few conflicts by chance.
    has_enough_conflicts = is_systematic or split_count >= _MIN_EXPECTED_COUNT
    return has_enough_conflicts and _have_different_scales(label_counts.values())


def _group_by_rater_and_image(graded_rows: Sequence[Row]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in graded_rows:
        image = row.cells.get("image") or (row.cells.get("patient"), row.cells.get("study"))
        groups[fold_name(row.cells.get("rater", "")), image].append(row)
    return list(groups.values())


def _find_split_groups(groups: Sequence[list[Row]], column: Column) -> list[list[Row]]:
    """The groups whose rows have more than one value in `column`."""
    return [
        group for group in groups if len({fold_name(column[r.number]) for r in group} - {""}) > 1
    ]


def _has_recurring_values(label_counts: Collection[Counter]) -> bool:
    """Whether a column's values recur, unlike those of row ids, timestamps and free text."""
    row_count = sum(counts.total() for counts in label_counts)
    return 2 <= len(label_counts) <= max(2, row_count / 2)


def _is_metadata(label_counts: Collection[Counter], row_count: int) -> bool:
    """Whether a column has too many values, is mostly blank, or only restates the label."""
    if len(label_counts) > _MAX_FINDING_COUNT:
        return True
    filled_count = sum(counts.total() for counts in label_counts)
    return filled_count < row_count / 2 or all(len(counts) == 1 for counts in label_counts)


def _is_numbering(values: Collection[str]) -> bool:
    """Whether the values differ only in a number, as `1` and `2` or `T1` and `T2` do."""
    return len({re.sub(r"\d+([.,]\d+)?", "0", value) for value in values}) == 1


def _have_different_scales(label_counts: Collection[Counter]) -> bool:
    """Whether the rows of one value lack labels that are frequent for another value."""
    return any(
        first.total() * sum(n for label, n in second.items() if label not in first) / second.total()
        >= _MIN_EXPECTED_COUNT
        and second.total() >= _MIN_EXPECTED_COUNT
        for first, second in permutations(label_counts, 2)
    )


def _build_error(
    table: ParsedTable, split_groups: Sequence[list[Row]], description: str
) -> InputError:
    location = str(table.path)
    if split_groups:
        location = format_rows(table.path, (row.number for group in split_groups for row in group))
    message = (
        f"{location}: {description} indicates that the labels grade different findings, and a run "
        "has one scale. Keep the rows of one finding, and train a run for each. If the column "
        'only marks repeat readings or describes the image, rename it to "session" or "comment".'
    )
    if "rater" not in table.rows[0].cells and not table.rows[0].extra_cells:
        message += " If it names raters, pass it as --rater-column."
    return InputError(message)
