"""What `translate` does to its output directory, with a fake in place of the network."""

import itertools
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import tifffile
from cli_runner import read_csv
from PIL import Image
from snapshots import read_tree

from tfcommon.data.preprocessing import Preprocessing
from tfcommon.errors import InputError
from tfcommon.outputs.manifest import MANIFEST_FILE
from tfunc.inference import size_limits
from tfunc.inference.results import Translation
from tfunc.models.run import Draws, Run
from tfunc.workflow import translate


@pytest.fixture
def make_run(stored_runs):
    def make_run(model_id="first", calibrated=True):
        def copy_images(images, *args, **kwargs):
            images = np.asarray(images)
            bounds = {"lower": images.copy(), "upper": images.copy()} if calibrated else {}
            scores = np.zeros(len(images))
            flags = {"ood_signals": scores[:, None], "ood_score": scores, "ood": scores > 1}
            return Translation(images.copy(), images / 2, images / 4, **bounds, **flags)

        run = Run(stored_runs / "tfunc/calibrated")
        run.record["model_id"], run.model = model_id, SimpleNamespace(translate=copy_images)
        return run

    return make_run


@pytest.fixture
def write_image(tmp_path, rng):
    def write_image(name, frame_count=1):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        frames = [
            Image.fromarray(f) for f in rng.integers(256, size=(frame_count, 8, 8), dtype="B")
        ]
        frames[0].save(path, append_images=frames[1:])
        return path

    return write_image


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def read_inputs(path):
    return [Path(row["input"]).name for row in read_csv(path)]


def assert_refused(message, run, inputs, output_directory, *args):
    before = read_tree(output_directory)
    with patch.object(run, "read_scans") as read_scans, pytest.raises(InputError, match=message):
        translate(run, inputs, output_directory, *args)
    assert read_tree(output_directory) == before and not read_scans.called


@pytest.mark.parametrize("name", ["scores.csv", "slices.csv", "a_lower.tif", "a_mean.png"])
def test_a_file_of_the_user_is_refused(make_run, write_image, output_directory, name):
    source = write_image("out/a.png")
    (output_directory / name).write_text("user")
    assert_refused(
        f"{name} is not an earlier output", make_run(calibrated=False), [source], output_directory
    )


def test_an_earlier_map_is_not_replaced_while_it_is_an_input(
    make_run, write_image, output_directory
):
    translate(make_run(), [source := write_image("out/a.png")], output_directory)
    assert_refused(
        "a_mean.png is an input",
        make_run(),
        [source, output_directory / "a_mean.png"],
        output_directory,
    )


def test_tables_are_merged_and_an_input_replaces_its_own_rows(
    make_run, write_image, output_directory
):
    first, second, third = write_image("a.tif", 2), write_image("b.tif", 3), write_image("c.png")
    for source in (first, second, third, shutil.copy(first, output_directory.parent / "a.tiff")):
        translate(make_run(), [Path(source)], output_directory)
    assert read_inputs(output_directory / "scores.csv") == ["b.tif", "c.png", "a.tiff"]
    assert read_inputs(output_directory / "slices.csv") == ["b.tif"] * 3 + ["a.tiff"] * 2
    assert output_directory.parent.name not in (output_directory / MANIFEST_FILE).read_text()


@pytest.mark.parametrize("name", ["second/a.png", "second/A.png", "second/a.tif", "first/a.png"])
def test_a_different_input_with_the_same_stem_is_refused(
    make_run, write_image, output_directory, name
):
    translate(make_run(), [write_image("first/a.png")], output_directory)
    inputs = [write_image("b.png"), write_image(name)]
    assert_refused("different input under the name a", make_run(), inputs, output_directory)
    for path in output_directory.glob("a_*"):
        path.unlink()
    assert translate(make_run(), inputs, output_directory).images == 2


@pytest.mark.parametrize(
    ("model_id", "sampling"),
    [("second", Draws()), ("first", Draws(reverse=True)), ("first", Draws(samples=3))],
)
def test_other_settings_must_replace_every_translation(
    make_run, write_image, output_directory, model_id, sampling
):
    inputs, run = [write_image("a.png"), write_image("b.png")], make_run(model_id, calibrated=False)
    translate(make_run(), inputs, output_directory)
    assert_refused("would mix", run, inputs[:1], output_directory, sampling)
    translate(run, inputs, output_directory, sampling)
    assert read_inputs(output_directory / "scores.csv") == ["a.png", "b.png"]
    assert not [*output_directory.glob("*_lower*"), *output_directory.glob("*_upper*")]


@pytest.mark.parametrize("name", ["scores.csv", "a_upper.tif"])
def test_a_modified_output_is_refused(make_run, write_image, output_directory, name):
    translate(make_run(), inputs := [write_image("a.png")], output_directory)
    (output_directory / name).write_bytes((output_directory / name).read_bytes() + b"edit")
    assert_refused(f"{name} has been modified", make_run(), inputs, output_directory)


def test_maps_whose_rows_were_deleted_are_kept_and_reported(
    make_run, write_image, output_directory, notes
):
    translate(make_run(), [write_image("a.png")], output_directory)
    (output_directory / "scores.csv").unlink()
    translate(make_run(), [write_image("b.png")], output_directory, progress=notes)
    assert (
        "no row for the earlier maps of a:" in notes.text
        and (output_directory / "a_mean.png").exists()
    )


def test_rows_match_maps_after_an_interruption_at_any_move(
    make_run, write_image, output_directory, tmp_path
):
    inputs = [write_image("a.png"), write_image("b.tif", 2)]
    translate(make_run(), inputs[:1], output_directory)
    original_replace, states = Path.replace, itertools.count()

    def copy_state_and_replace(path, target):
        if Path(target).parent == output_directory:
            shutil.copytree(output_directory, tmp_path / f"state{next(states)}")
        return original_replace(path, target)

    run = make_run("second", calibrated=False)
    with patch.object(Path, "replace", copy_state_and_replace):
        translate(run, inputs, output_directory)
    expected = read_tree(output_directory)
    assert next(states) >= 10
    for state in tmp_path.glob("state*"):
        if (state / "scores.csv").exists():
            names = read_inputs(state / "scores.csv")
            # Only the first translation has bounds, and only the second has b.
            assert (state / "a_lower.tif").exists() == (names == ["a.png"])
            assert all((state / f"{name[0]}_epistemic.tif").exists() for name in names)
        translate(run, inputs, state)
        assert read_tree(state) == expected


def test_a_conflict_that_arises_during_translation_is_refused(
    make_run, write_image, output_directory
):
    run, other = make_run(), write_image("other/a.png")
    copy_images = run.model.translate

    def translate_both(images, *args, **kwargs):
        translate(make_run(), [other], output_directory)
        return copy_images(images)

    run.model.translate = translate_both
    with pytest.raises(InputError, match="different input"):
        translate(run, [write_image("a.png")], output_directory)
    assert [row["input"] for row in read_csv(output_directory / "scores.csv")] == [str(other)]


def test_frames_keep_their_order_over_several_model_calls(make_run, write_image, output_directory):
    translate(make_run(), [source := write_image("a.tif", 37)], output_directory)
    expected = tifffile.imread(source)
    np.testing.assert_allclose(
        tifffile.imread(output_directory / "a_mean.tif"), expected, atol=1e-3
    )


def test_an_oversized_image_is_refused_before_it_is_decoded(make_run, output_directory, tmp_path):
    Image.new("1", (8900, 8900)).save(source := tmp_path / "a.png")
    with (
        patch("tfunc.models.run.decode_scan") as decode,
        pytest.raises(InputError, match="40,000,000 pixels"),
    ):
        translate(make_run(), [source], output_directory)
    assert not decode.called and not output_directory.exists()


def test_size_limits_admit_clinical_scans_and_count_channels_and_frames():
    for shape, channels in [((1, 5000, 4000), 1), ((300, 512, 512), 3), ((1, 3024, 4032), 3)]:
        size_limits.require_translatable_shape(shape, channels)
    with pytest.raises(ValueError, match="13,333,333 pixels"):
        size_limits.require_translatable_shape((1, 5000, 4000), 3)
    with pytest.raises(ValueError, match="268,435,456 voxels"):
        size_limits.require_translatable_shape((100, 2000, 2000), 1)
    size_limits.require_translatable_field((2048, 2048), Preprocessing(512, 512, 1), 16)
    with pytest.raises(ValueError, match="1,048,576 pixels"):
        size_limits.require_translatable_field((2048, 2048), Preprocessing(512, 512, 1), 64)
