"""Validates a ratings table against its images, for `check` and `train`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tfaddle.data import leakage, patients
from tfaddle.data.grades import Grades
from tfaddle.data.rating_table import Rating, RatingTable
from tfaddle.data.ratings import (
    SheetFormat,
    check_gold,
    list_rater_names,
    read_ratings,
)
from tfcommon.data.decoding import ScanMetadata
from tfcommon.data.loader import ImageLoader
from tfcommon.data.lookup import ImageIndex
from tfcommon.data.splits import group_rows
from tfcommon.errors import InputError, format_count, format_list, format_quoted
from tfcommon.io.scan import Source
from tfcommon.progress import Progress
from tfcommon.runtime import pause_garbage_collector
from tfcommon.types import Array


@dataclass(frozen=True)
class Audit:
    """Counts of the data that training would use.

    A row that names a study counts as one rating for each of its images.

    Attributes:
        patients: The number of patient ids in the table or, for rows without one, in DICOM headers.
        grades: Rating counts, by grade name.
        by_rater: Rating counts, by rater name.
        by_study: Rating counts, by study id.
        by_patient: Rating counts, by patient id.
        left_out: The numbers of excluded rows, by reason.
        unnamed_images: Images in the directory that no row names.
        duplicates: Groups of files with identical pixels.
        in_both_sets: Patients (or images without a patient id) that are also in the gold table.
        skipped: Counts of non-image files, by reason.
        unreadable: The read error of each file that `--skip-unreadable` excludes.
        leakage_note: Why the gold table could not be checked for training patients, if so.
    """

    ratings: int
    raters: int
    images: int
    studies: int
    patients: int
    grades: dict[str, int]
    by_rater: dict[str, int]
    by_study: dict[str, int]
    by_patient: dict[str, int]
    left_out: dict[str, list[int]]
    unnamed_images: list[str]
    duplicates: list[list[str]]
    in_both_sets: list[str]
    skipped: dict[str, int]
    unreadable: dict[str, str]
    leakage_note: str | None = None


@dataclass(frozen=True)
class AuditedData:
    """The valid ratings, with their audit.

    Attributes:
        identities: For each rating, the result of `patients.list_identities`.
        groups: Shape (ratings,). Equal for ratings that must stay on one side of a split.
        file_indices: Each file's index among the sources that `read_sources` received.
    """

    audit: Audit
    ratings: list[Rating]
    identities: list[list[str]]
    groups: Array
    file_indices: dict[str, int]
    grades: Grades
    rater_names: list[str] | None


@pause_garbage_collector()
def audit_ratings(
    ratings_path: Path,
    image_index: ImageIndex,
    grade_names: Sequence[str] | None,
    gold_path: Path | None,
    form: SheetFormat,
    blind: bool,
    read_sources: Callable[[Sequence[Source]], list[ScanMetadata | None]],
    collect_all_errors: bool = False,
) -> AuditedData:
    """Reads and validates the tables, and excludes ratings whose patient is in the gold table.

    Args:
        blind: Whether the ratings table may lack a rater column.
        read_sources: Decodes the images that the tables name, with None for an unreadable one.
        collect_all_errors: Whether to decode the images even if the tables have errors, so that
            one `InputError` reports both.
    """
    loader, progress = image_index.loader, image_index.loader.progress
    all_files = image_index.files
    explicit_grades = Grades.from_names(grade_names) if grade_names else None
    table, grades = read_ratings(ratings_path, image_index, form, explicit_grades, not blind)
    gold = (
        read_gold(gold_path, image_index, form.for_gold, grades)
        if gold_path
        else RatingTable(ratings_path)
    )
    if not blind:
        list_rater_names(table)
    if (errors := table.errors + gold.errors) and not collect_all_errors:
        raise InputError("\n".join(errors))

    files = sorted({rating.file for rating in (*table.ratings, *gold.ratings)})
    scans = read_sources([image_index.make_source(file) for file in files])
    metadata = {file: scan for file, scan in zip(files, scans, strict=True) if scan}
    for rating_table in (table, gold):
        rating_table.keep_readable(metadata)
    if errors := [*table.errors, *gold.errors, *filter(None, [loader.error_message])]:
        raise InputError("\n".join(errors))
    named_files = set(files)
    unnamed_loader = ImageLoader(loader.options, progress, loader.use_cache)
    unnamed_images = ImageIndex(image_index.root, unnamed_loader).filter_images(
        f for f in all_files if f not in named_files
    )
    loader.skipped |= unnamed_loader.skipped
    loader.report_failures()

    # The order of the table's rows must not change the model.
    table.ratings.sort(key=lambda rating: (rating.file, rating.rater, rating.grade))
    all_ratings = [*table.ratings, *gold.ratings]
    placeholder_ids = patients.find_placeholder_ids(all_ratings, metadata)
    identities = [
        patients.list_identities(rating, metadata[rating.file], placeholder_ids)
        for rating in all_ratings
    ]
    groups, gold_groups = np.split(group_rows(identities), [len(table.ratings)])
    is_disjoint = ~np.isin(groups, gold_groups)
    if len(is_disjoint) and not is_disjoint.any():
        raise InputError(
            f"Every patient or image of {ratings_path} is in {gold_path}. Use another gold table."
        )

    def get_patient_id(rating: Rating) -> str:
        if rating.patient:
            return rating.patient
        header_id = metadata[rating.file].patient
        return "" if header_id in placeholder_ids else header_id

    overlapping = {
        get_patient_id(rating) or rating.file
        for rating, is_kept in zip(table.ratings, is_disjoint, strict=True)
        if not is_kept
    }
    # The reason is a key of `left_out`, in `--json` and in `run.json`.
    table.filter_ratings(is_disjoint, "the patient or picture is in the gold table too")
    training_identities = [identities[index] for index in np.flatnonzero(is_disjoint)]
    gold_identities = identities[len(is_disjoint) :]
    leakage.refuse_near_matches(table, training_identities, gold, gold_identities)
    ratings = table.finalize_ratings(progress)
    training_has_ids = any(map(leakage.has_patient_id, training_identities))
    leakage_note = leakage.describe_missing_ids(gold.ratings, gold_identities, training_has_ids)
    if leakage_note:
        progress.note(f"{gold_path}: {leakage_note}")
    patients.require_enough_patients(groups[is_disjoint])
    by_grade = Counter(rating.grade for rating in ratings)
    if len(by_grade) < 2:
        raise InputError(f"{ratings_path} has only one grade, so there is nothing to learn.")
    rater_names = None if blind else list_rater_names(table, progress)
    by_rater = _count_names(rating.rater for rating in ratings)
    by_patient = _count_names(map(get_patient_id, ratings))
    studies = Counter(rating.case for rating in ratings if rating.study)
    has_unique_study_ids = len({study for _, study in studies}) == len(studies)
    result = Audit(
        ratings=len(ratings),
        raters=len(by_rater),
        images=len({rating.file for rating in ratings}),
        studies=len(studies),
        patients=len(by_patient),
        grades={name: by_grade[index] for index, name in enumerate(grades.names)},
        by_rater=by_rater,
        by_study={
            case[1] if has_unique_study_ids else "/".join(case): n for case, n in studies.items()
        },
        by_patient=by_patient,
        left_out=table.excluded_rows,
        unnamed_images=unnamed_images,
        duplicates=_find_duplicates(metadata),
        in_both_sets=sorted(overlapping),
        skipped=loader.skipped_by_reason,
        unreadable=loader.unreadable,
        leakage_note=leakage_note,
    )
    _report_warnings(result, len(placeholder_ids), progress)
    file_indices = {file: index for index, file in enumerate(files)}
    return AuditedData(
        result, ratings, training_identities, groups[is_disjoint], file_indices, grades, rater_names
    )


def read_gold(
    path: Path, image_index: ImageIndex, form: SheetFormat, grades: Grades
) -> RatingTable:
    table, _ = read_ratings(path, image_index, form, grades)
    check_gold(table)
    if not table.errors and len({rating.grade for rating in table.ratings}) < 2:
        table.errors.append(f"{path} has only one grade. Gold needs cases of at least two.")
    return table


def _count_names(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(filter(None, names)).most_common())


def _find_duplicates(metadata: dict[str, ScanMetadata]) -> list[list[str]]:
    by_digest = defaultdict(list)
    for file, scan in metadata.items():
        by_digest[scan.digest].append(file)
    return [files for files in by_digest.values() if len(files) > 1]


def _report_warnings(result: Audit, placeholder_count: int, progress: Progress) -> None:
    if unused := [name for name, count in result.grades.items() if not count]:
        progress.note(f"Nobody gave the grade {format_quoted(unused)}; it stays on the scale.")
    if duplicates := result.duplicates:
        progress.note(
            f"{format_count(len(duplicates), 'image')} under several names, such as "
            f"{format_list(duplicates[0])}: the copies stay on one side of every split."
        )
    if unnamed := result.unnamed_images:
        progress.note(
            f"No row names {format_count(len(unnamed), 'image')}: "
            f"{format_list(unnamed, max_count=3)}."
        )
    if placeholder_count:
        progress.note(
            f"Ignored {format_count(placeholder_count, 'DICOM id')} that most images or several "
            "patients share."
        )
    if missing_id_count := result.ratings - sum(result.by_patient.values()):
        progress.note(
            f"No patient is named for {format_count(missing_id_count, 'rating')}, so the "
            "validation set is split by study or image there. If patients have several, add the "
            "column or --patient-column."
        )
