"""The training data that pairs give, and the commands that take pairs."""

import shutil
from unittest.mock import patch

import numpy as np
import pytest
from cli_runner import invoke_command
from factories import make_nifti, write_series

from tfaddle_cli.unc import main
from tfcommon.data.loader import ImageLoader
from tfcommon.errors import InputError
from tfcommon.io.writer import write_image
from tfunc import Run
from tfunc.data.phantoms import draw_brain
from tfunc.io.domains import load_domains
from tfunc.io.pairs import CaseReader
from tfunc.recipes import DEFAULT
from tfunc.workflow import find_pairs


def write_table(path, indices, pairs_per_patient=2):
    rows = [f"t1/{i}.png,t2/{i}.png,p{i // pairs_per_patient}" for i in indices]
    path.write_text("\n".join(["source,target,patient", *rows]))
    return path


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("pairs"), np.random.default_rng(0)
    for index in range(40):
        for name, image in draw_brain(rng, 32).items():
            write_image(directory / name / f"{index}.png", image)
    return directory


def load_pairs(table, validation=None, **options):
    return load_domains(
        None, None, validation, find_pairs(table, **options), DEFAULT, ImageLoader()
    )


def list_patients(scans):
    return {source.patient for source in scans.sources}


@pytest.mark.parametrize(("subject_count", "expected_count"), [(7, 0), (8, 3), (40, 6)])
def test_fully_paired_data_holds_out_subjects(directory, subject_count, expected_count):
    data = load_pairs(write_table(directory / "a.csv", range(subject_count), 1))
    assert data.is_fully_paired and data.source is data.paired[0]
    assert data.counts["validation_pairs"] == expected_count
    assert data.counts["source"] == data.counts["training_pairs"] == subject_count - expected_count
    assert data.source.slice_indices.tolist() == [-1] * (subject_count - expected_count)


def test_the_split_is_by_patient_and_independent_of_the_row_order(directory):
    first, second = (
        load_pairs(write_table(directory / "a.csv", range(20)[::step])) for step in (1, -1)
    )
    assert list_patients(first.held_out_scans[0]) == list_patients(second.held_out_scans[1])
    assert (first.counts["source_subjects"], first.counts["source"]) == (7, 14)
    assert not any(map(first.training_identities.matches_any, first.held_out[0].identities))


def test_a_validation_patient_is_excluded_from_training(directory):
    validation = find_pairs(write_table(directory / "b.csv", [19, 20, 21]))
    counts = load_pairs(write_table(directory / "a.csv", range(19)), validation).counts
    assert (counts["training_pairs"], counts["validation_pairs"]) == (18, 3)


def test_directories_are_fully_paired_if_they_are_the_pairs(directory):
    sides = directory / "t1", directory / "t2"
    some_pairs = find_pairs(write_table(directory / "a.csv", range(20)))
    assert load_domains(*sides, None, sides, DEFAULT, ImageLoader()).is_fully_paired
    data = load_domains(*sides, None, some_pairs, DEFAULT, ImageLoader())
    assert not data.is_fully_paired and data.held_out is None
    assert data.source.scan_indices.tolist() == list(range(40))


def test_misaligned_pairs_are_refused_unless_allowed(tmp_path, rng):
    for index in range(4):
        t1, t2 = draw_brain(rng, 64).values()
        write_image(tmp_path / f"t1/{index}.png", t1)
        write_image(tmp_path / f"t2/{index}.png", np.roll(t2, 3 * (index == 2), axis=0))
    table = write_table(tmp_path / "a.csv", range(4))
    with pytest.raises(InputError, match=r"^\S+t2/2.png .* by 3.0 pixels\. .*--allow-misaligned"):
        load_pairs(table)
    assert load_pairs(table, allow_misaligned=True).counts["training_pairs"] == 4


def test_a_target_is_resampled_and_its_uncovered_slices_are_dropped(tmp_path, stored_runs, rng):
    brains = [draw_brain(rng, 32) for _ in range(7)]
    t1, t2 = (np.array([255 * b[name][..., 0] for b in brains], "B") for name in ("t1", "t2"))
    t1[0] = 0
    write_series(tmp_path / "t1", t1, spacing=(4, 4, 5))
    # The target lacks the last two slices, and has a wider field of view and another axis order.
    target = make_nifti(
        np.pad(t2[:5], [(0, 0), (0, 3), (0, 9)]), spacing=(4, 4, 5), orientation="PSR"
    )
    target.to_filename(tmp_path / "t2.nii")
    (table := tmp_path / "a.csv").write_text("source,target\nt1,t2.nii")
    data = load_pairs(table)
    (case,) = CaseReader(
        Run(stored_runs / "tfunc/calibrated"), *find_pairs(table), ImageLoader()
    ).iterate_cases("")
    assert data.target.slice_indices.tolist() == [1, 2, 3, 4]
    assert data.target.scan_indices.tolist() == [0] * 4
    for frames in (data.target.frames[:], case.target[case.loaded.scan.evaluation_mask]):
        assert np.corrcoef(frames.ravel(), t2[1:5].ravel())[0, 1] > 0.9999
    assert data.target.digests == [f"pixels {case.metadata[1].digest}"]


def test_train_reads_pairs_and_suffixes_from_a_config_file(directory, tmp_path):
    for path in directory.glob("t?/?.png"):
        path.copy(tmp_path / f"{path.stem}_{path.parent.name}.png")
    (tmp_path / "a.toml").write_text(f"pairs = '{tmp_path}'\nsuffixes = ['t1', 't2']")
    arguments = "train", "--config", tmp_path / "a.toml", "--out", tmp_path / "run"
    with patch("tfunc.workflow.training.create_context", side_effect=InputError("stub")):
        assert "Training on 7 source and 7 target" in invoke_command(main, *arguments, code=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --out run", "or neither and --pairs"),
        ("train a b --suffixes t1 t2 --out run", "--suffixes needs --pairs"),
        ("train --pairs a --paired-source a --paired-target b --out run", "not both"),
        ("calibrate run a --pairs b", "either SOURCE or --pairs"),
    ],
)
def test_conflicting_options_are_refused(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in invoke_command(main, *arguments.split(), code=2)


def test_calibrate_groups_a_table_by_patient_and_reverse_keeps_its_columns(stored_runs, tmp_path):
    run = shutil.copytree(stored_runs / "tfunc/calibrated", tmp_path / "run")
    sources = sorted((stored_runs / "brains/test_t1").iterdir())
    rows = [f"{path},{path.parents[1]}/test_t2/{path.name},one" for path in sources]
    (tmp_path / "a.csv").write_text("\n".join(["source,target,patient", *rows]))
    arguments = "calibrate", run, "--pairs", tmp_path / "a.csv", "--no-export", "--reverse"
    assert "these are of 1 subject" in invoke_command(main, *arguments, code=2)
