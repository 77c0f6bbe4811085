import json
import shutil
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from cli_runner import get_column, invoke_command, read_csv, run_executable
from click.testing import CliRunner
from factories import make_dicom, make_nifti, save_dicom, write_lossless_variants
from PIL import Image
from sklearn.metrics import cohen_kappa_score, roc_auc_score
from tiny_recipes import use_tiny_recipes

from tfaddle import Run, demo, metrics, workflow
from tfaddle.data.phantoms import GRADES, write_phantoms
from tfaddle.recipes import RECIPES
from tfaddle_cli.addle import main

tfaddle = partial(invoke_command, main)


def make_train_args(data, output_path, *extra_args):
    return [
        *("train", data.ratings, "--images", data.images, "--grades", ",".join(GRADES)),
        *("--out", output_path, "--no-export", "--weights", "none"),
        *("--size", 32, "--batch-size", 16, "--epochs", 1, *extra_args),
    ]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("phantoms"), patients=96, readers=4, size=48)


@pytest.fixture(scope="module")
def run(data):
    output_path = data.images.parent / "liver"
    with use_tiny_recipes():
        tfaddle(*make_train_args(data, output_path, "--epochs", 8))
    return output_path


@pytest.fixture(scope="module")
def predictions(data, run):
    output_path = run.parent / "grades.csv"
    tfaddle("predict", run, data.gold_test, "--images", data.images, "--out", output_path)
    return output_path


def test_the_run_records_its_metadata_and_keeps_the_best_epoch(run):
    record, history = json.loads((run / "run.json").read_text()), read_csv(run / "history.csv")
    assert record["grades"] == list(GRADES) and len(record["raters"]) == 4
    assert record["counts"]["ratings"] == 192 and record["counts"]["stopping_ratings"] == 20
    assert (
        len(history) == 8 and record["best_epoch"] == get_column(history, "val_loss").argmin() + 1
    )


def test_train_prints_the_report_that_it_wrote(data, run, tmp_path):
    run_copy = shutil.copytree(run, tmp_path / "run")
    args = list(map(str, make_train_args(data, run_copy, "--epochs", 8, "--resume")))
    with use_tiny_recipes():
        (run_copy / "report.html").write_text("annotated")
        assert f"Report: {run_copy / 'report-2.html'}\n" in CliRunner().invoke(main, args).stdout
        (run_copy / "report.html").unlink()
        assert f"Report: {run_copy / 'report.html'}\n" in CliRunner().invoke(main, args).stdout


def test_no_patient_or_path_is_stored(data, run):
    with zipfile.ZipFile(run / "model.keras") as archive:
        stored_bytes = b"".join(archive.read(name) for name in archive.namelist())
    stored_bytes += (run / "run.json").read_bytes()
    assert (
        b"ratings-00" not in stored_bytes and str(data.images.parent).encode() not in stored_bytes
    )


def test_predictions_are_consistent_and_studies_average_their_images(data, predictions):
    rows, studies = read_csv(predictions), read_csv(predictions.with_suffix(".studies.csv"))
    assert list(rows[0]) == [
        "image",
        "score",
        "grade",
        *(f"p_{name}" for name in GRADES),
        "disagreement",
        "ood",
    ]
    assert [row["image"] for row in rows] == [row["image"] for row in read_csv(data.gold_test)]
    probabilities = np.stack([get_column(rows, f"p_{grade}") for grade in GRADES], axis=1)
    np.testing.assert_allclose(probabilities @ np.arange(4), get_column(rows, "score"), atol=1e-5)
    assert [row["grade"] for row in rows] == [
        GRADES[i] for i in (probabilities.cumsum(1) >= 0.5).argmax(1)
    ]
    study_scores = get_column(rows, "score").reshape(-1, 2).mean(axis=1)
    np.testing.assert_allclose(get_column(studies, "score"), study_scores, atol=1e-5)


def test_evaluate_scores_studies_against_gold(data, run, predictions):
    result = tfaddle("evaluate", run, data.gold_test, "--images", data.images)
    gold = np.array([GRADES.index(row["label"]) for row in read_csv(data.gold_test)[::2]])
    scores = get_column(read_csv(predictions.with_suffix(".studies.csv")), "score")
    assert result["cases"] == 24 and result["jt"] > 0.8
    assert result["auc"] == pytest.approx([roc_auc_score(gold > k, scores) for k in range(3)])


def test_evaluate_predicts_each_row_as_its_rater(data, run, tmp_path):
    gold, expected, lines = read_csv(data.gold_test), [], ["image,rater,label"]
    for rater in ("reader01", "reader03"):
        output_path = tmp_path / "one.csv"
        tfaddle(
            "predict",
            run,
            data.gold_test,
            "--images",
            data.images,
            "--rater",
            rater,
            "--out",
            output_path,
        )
        expected += read_csv(output_path)
        lines += [f"{row['image']},{rater},{row['label']}" for row in gold]
    (tmp_path / "reads.csv").write_text("\n".join(lines))
    result = tfaddle("evaluate", run, tmp_path / "reads.csv", "--images", data.images)
    labels, grades = (
        [GRADES.index(row[column]) for row in rows]
        for column, rows in [("label", gold * 2), ("grade", expected)]
    )
    probabilities = np.stack([get_column(expected, f"p_{grade}") for grade in GRADES], axis=1)
    assert result["loss"] == pytest.approx(metrics.frank_hall_loss(labels, probabilities), rel=1e-4)
    assert result["kappa"] == pytest.approx(cohen_kappa_score(labels, grades, weights="quadratic"))


@patch("tfcommon.runs.publishing.export_run")
def test_select_changes_the_default_rater_and_exports(export_mock, data, run, tmp_path):
    run_copy = shutil.copytree(run, tmp_path / "liver")
    selected = tfaddle("select", run_copy, data.gold_select, "--images", data.images)
    assert export_mock.call_args.args[0].model.greedy_raters
    files = sorted(data.images.glob("gold_test*"))[:5]
    assert tfaddle("predict", run_copy, *files, "--out", tmp_path / "a.csv")["rater"] == "greedy"
    rows = read_csv(tmp_path / "a.csv")
    images = np.stack([np.asarray(Image.open(file)) for file in files])[..., None] / np.float32(255)
    expected = Run(run).model.rate(images, selected["greedy_raters"])
    np.testing.assert_allclose(get_column(rows, "score"), expected.score, atol=1e-5)


def test_every_lossless_encoding_of_an_image_gets_the_same_score(data, run, tmp_path):
    grey = np.asarray(Image.open(data.images / "gold_test-0000a.png")) // 2 + 9
    files = write_lossless_variants(tmp_path / "forms", grey)
    tfaddle("predict", run, tmp_path / "forms", "--out", tmp_path / "a.csv")
    expected = Run(run).model.rate(grey[None, ..., None] / 255).score
    np.testing.assert_allclose(
        get_column(read_csv(tmp_path / "a.csv"), "score"), [*expected] * len(files), atol=1e-5
    )


def test_a_clip_gets_the_mean_of_its_frames_and_counts_once_in_its_study(data, run, tmp_path):
    frames = np.stack([Image.open(file) for file in sorted(data.images.glob("gold_test*"))[:6:2]])
    for name, pixels in [("clip", frames[:2]), ("still", frames[2])]:
        save_dicom(make_dicom(pixels, StudyInstanceUID="1.2.3"), tmp_path / "study" / name)
    (tmp_path / "study" / "Thumbs.db").write_bytes(b"thumbs")
    tfaddle("predict", run, tmp_path / "study", "--rater", "reader01", "--out", tmp_path / "a.csv")
    frame_ratings = Run(run).model.rate(frames[..., None] / 255, "reader01")
    expected = [frame_ratings.score[:2].mean(), frame_ratings.score[2]]
    np.testing.assert_allclose(
        get_column(read_csv(tmp_path / "a.csv"), "score"), expected, atol=1e-5
    )
    assert Run(run).rate_files(tmp_path / "study" / "clip", rater="reader01")[
        1
    ].score == pytest.approx(expected[:1], abs=1e-5)
    (study,) = read_csv(tmp_path / "a.studies.csv")
    assert study["study"] == "1.2.3" and float(study["score"]) == pytest.approx(
        np.mean(expected), abs=1e-5
    )
    (tmp_path / "reads.csv").write_text("study,rater,label\n1.2.3,reader01,mild")
    loss = metrics.frank_hall_loss(
        [1, 1], [frame_ratings.probabilities[:2].mean(0), frame_ratings.probabilities[2]]
    )
    assert tfaddle("evaluate", run, tmp_path / "reads.csv", "--images", tmp_path)[
        "loss"
    ] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("file_name", ["clip.dcm", "volume.nii"])
def test_a_finding_in_any_frame_changes_the_score(data, run, tmp_path, file_name):
    background = np.asarray(Image.open(data.images / "gold_test-0000a.png"))
    lesion, paths, frame_count = np.maximum(background, 255 * np.eye(48, dtype=np.uint8)), [], 20
    for lesion_index in [*range(frame_count), None]:
        frames = np.stack([lesion if i == lesion_index else background for i in range(frame_count)])
        paths.append(tmp_path / f"{lesion_index}_{file_name}")
        if file_name == "clip.dcm":
            save_dicom(make_dicom(frames), paths[-1])
        else:
            make_nifti(frames).to_filename(paths[-1])
    *scores, clean_score = Run(run).rate_files(*paths)[1].score
    np.testing.assert_allclose(scores, scores[0], atol=1e-5)
    assert abs(scores[0] - clean_score) > 1e-3


def test_a_corrupt_file_stops_prediction_unless_it_is_skipped(data, run, tmp_path):
    shutil.copy(data.images / "gold_test-0000a.png", tmp_path / "a.png")
    (tmp_path / "b.dcm").write_text("damaged")
    args = ("predict", run, tmp_path, "--out", tmp_path / "new" / "a.csv")
    assert "b.dcm" in tfaddle(*args, code=2) and not (tmp_path / "new").exists()
    result = tfaddle(*args, "--skip-unreadable")
    assert (result["images"], result["unreadable"]) == (1, 1)


def test_an_ood_image_is_flagged_and_most_in_distribution_images_are_not(
    run, predictions, tmp_path, rng
):
    Image.fromarray(rng.integers(0, 256, (90, 70, 3), np.uint8)).save(tmp_path / "noise.jpg")
    assert tfaddle("predict", run, tmp_path, "--out", tmp_path / "a.csv")["ood"] == 1
    assert np.mean([row["ood"] == "true" for row in read_csv(predictions)]) < 0.25


def test_evaluate_rejects_training_patients_and_images(data, run, tmp_path):
    shutil.copy(data.images / "ratings-0000a.png", tmp_path / "renamed.png")
    for name in "ab":
        shutil.copy(data.images / f"gold_test-0000{name}.png", tmp_path / f"{name}.png")
    table = tmp_path / "gold.csv"
    table.write_text("image,label,patient\nrenamed,none,new\na,mild,ratings-0001\nb,mild,other\n")
    assert "rows 2 and 3" in tfaddle("evaluate", run, table, "--images", tmp_path, code=2)
    result = tfaddle("evaluate", run, table, "--images", tmp_path, "--allow-seen")
    assert result["cases"] == 3 and result["auc"][2] is None


@patch.dict(RECIPES, paper=replace(RECIPES["paper"], stages=2))
def test_gold_patients_are_excluded_from_training_and_the_paper_recipe_runs(data, tmp_path):
    gold = tmp_path / "gold.csv"
    gold.write_text(data.gold_select.read_text() + "ratings-0000a.png,mild,s,ratings-0000\n")
    result = tfaddle(
        *make_train_args(data, tmp_path / "paper", "--recipe", "paper", "--gold", gold)
    )
    assert result["counts"]["ratings"] == 190 and result["greedy_raters"]
    model = Run(tmp_path / "paper").model
    assert model.inject_at == ("stage2_block1_conv1",) and not model.inject_head
    assert (model.codes.code_size, model.codes.prior_variance) == (10, 1)


@use_tiny_recipes()
def test_the_plain_method_ignores_raters_and_is_deterministic_for_a_seed(data, tmp_path):
    header, *lines = data.ratings.read_text().splitlines()
    anonymous = tmp_path / "anonymous.csv"
    anonymous.write_text("\n".join(line.rsplit(",", 1)[0] for line in [header, *lines[::-1]]))
    (tmp_path / "plain.toml").write_text('method = "plain"\nseed = 5\n')
    tfaddle(*make_train_args(data, tmp_path / "a", "--method", "plain", "--seed", 5))
    tfaddle(
        *make_train_args(
            replace(data, ratings=anonymous), tmp_path / "b", "--config", tmp_path / "plain.toml"
        )
    )
    first_weights, second_weights = (Run(tmp_path / name).model.get_weights() for name in "ab")
    for actual, expected in zip(first_weights, second_weights, strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_invalid_input_gives_an_error_message_and_changes_no_file(data, run, tmp_path):
    new_path, original_ratings = tmp_path / "new", data.ratings.read_text()
    (tmp_path / "reads.csv").write_text("image,rater,label\ngold_test-0000a,Zed,none\n")
    (tmp_path / "bad.toml").write_text("epoch = 3")
    cases = {
        "already holds a run": make_train_args(data, run),
        "does not exist": make_train_args(replace(data, ratings=tmp_path / "no.csv"), new_path),
        'no column "rater"': make_train_args(replace(data, ratings=data.gold_test), new_path),
        "no image": make_train_args(replace(data, images=tmp_path), new_path),
        "Cannot write": make_train_args(data, data.ratings / "run"),
        'sets "epoch"': make_train_args(data, new_path, "--config", tmp_path / "bad.toml"),
        "not a finished run": ["export", new_path],
        'no rater "Zed"': [
            "predict",
            run,
            data.images,
            "--rater",
            "Zed",
            "--out",
            new_path / "a.csv",
        ],
        "other than predictions": ["predict", run, data.images, "--out", data.ratings],
        'the rater "Zed"': ["evaluate", run, tmp_path / "reads.csv", "--images", data.images],
        "holds other files": ["demo", "--out", tmp_path],
    }
    for message, args in cases.items():
        assert message in tfaddle(*args, code=2)
    assert not new_path.exists() and data.ratings.read_text() == original_ratings


def test_the_offline_error_names_the_weights_option_without_tensorflow_logs(data, tmp_path):
    args = make_train_args(data, tmp_path / "run", "--weights", "imagenet")
    result = run_executable(
        "tfaddle", *args, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "empty")
    )
    assert result.returncode == 2 and "--weights" in result.stderr.splitlines()[-1]
    assert len(result.stderr.splitlines()) <= 5, result.stderr


@patch("tfcommon.runs.publishing.export_run")
def test_the_demo_learns_and_reports_that_its_data_are_synthetic(export_mock, tmp_path):
    small_recipe = replace(RECIPES["default"], stages=1, batch_size=16)
    with (
        patch.object(demo, "run_demo", partial(demo.run_demo, patients=96, epochs=4)),
        patch.object(workflow, "train", partial(workflow.train, recipe=small_recipe)),
    ):
        result = tfaddle("demo", "--out", tmp_path / "demo")
    assert "synthetic" in result["data"] and result["test"]["jt"] > 0.8
    assert export_mock.called and (Path(result["run"]) / "report.html").is_file()
