"""Directories that are swapped, duplicated, or of another modality."""

import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from tfcommon.data.loader import DEFAULT_FILES, ImageLoader
from tfcommon.errors import InputError
from tfcommon.io.writer import write_image
from tfcommon.progress import SILENT
from tfunc import Run, UncertainCycleGAN, workflow
from tfunc.data import contrast
from tfunc.data.phantoms import draw_brain
from tfunc.io import domain_checks
from tfunc.io.domain import Domain
from tfunc.io.domains import load_domains
from tfunc.recipes import DEFAULT
from tfunc.workflow import refitting

_rng = np.random.default_rng(1)
_brains = [draw_brain(_rng, 16) for _ in range(24)]
T1, T2 = (np.array([brain[name] for brain in _brains], "float32") for name in ("t1", "t2"))
_radius = np.hypot(*(np.indices((16, 16, 1))[:2] - 7.5))
# A saturated skull around nearly uniform tissue.
CT = np.select([_radius > 7.5, _radius > 5.5], [0, 1], _rng.normal(0.35, 0.02, T1.shape))
CT = CT.astype("float32")


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("domains")
    sets = {"t1": T1[:16], "t2": T2[:16], "val_t1": T1[16:], "val_t2": T2[16:], "ct": CT}
    sets |= {"copy_t1": T1[:16], "dim_t1": T1[16:] / 2, "dim_t2": T2[16:] / 2}
    for name, images in sets.items():
        for index, image in enumerate(images):
            write_image(directory / name / f"{index:02}.png", image)
    return directory


def load_test_domains(directory, target="t2", validation=(), paired=()):
    pairs = (tuple(directory / name for name in names) or None for names in (validation, paired))
    return load_domains(
        directory / "t1", directory / target, *pairs, DEFAULT, ImageLoader(DEFAULT_FILES)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": "t1"}, r"identical images \(16 of 16\)"),
        ({"target": "copy_t1"}, "identical images"),
        ({"validation": ("val_t1", "val_t1")}, "identical images"),
        ({"paired": ("t1", "copy_t1")}, "identical images"),
        ({"validation": ("val_t2", "val_t1")}, "--val-source .* target domain, and .* Swap them"),
        ({"paired": ("dim_t2", "dim_t1")}, "--paired-source .* target domain, and .* Swap them"),
        ({"validation": ("val_t1", "dim_t1")}, "^--val-target .* looks like the source domain"),
        ({"validation": ("val_t2", "dim_t2")}, "^--val-source .* the target domain. Give"),
    ],
)
def test_training_refuses_swapped_and_identical_directories(data_directory, arguments, message):
    with pytest.raises(InputError, match=message):
        load_test_domains(data_directory, **arguments)


def test_training_accepts_fully_paired_data_and_pairs_with_another_gain(data_directory):
    counts = load_test_domains(data_directory, "t2", ("dim_t1", "val_t2"), ("t1", "t2")).counts
    assert (counts["training_pairs"], counts["validation_pairs"]) == (16, 8)


def test_swapped_pairs_of_one_contrast_are_recognised_by_their_noise(rng):
    noisy = T1 + rng.normal(0, 0.2, T1.shape)
    directories, domains = (Path("a"), Path("b")), (noisy[:16], T1[:16])
    domain_checks.require_pair_order("--val", directories, (noisy[16:], T1[16:]), domains)
    with pytest.raises(InputError, match="Swap them"):
        domain_checks.require_pair_order("--val", directories, (T1[16:], noisy[16:]), domains)


@pytest.fixture(scope="module")
def stored_run(stored_runs, tmp_path_factory):
    return Run(
        shutil.copytree(stored_runs / "tfunc/calibrated", tmp_path_factory.mktemp("a") / "b")
    )


@pytest.mark.parametrize("is_format_1", [True, False])
def test_a_new_gain_is_accepted_and_another_contrast_is_not(stored_run, is_format_1, monkeypatch):
    if not is_format_1:
        statistics = {"source": T1, "target": T2}.items()
        stored = {name: asdict(contrast.measure_contrast(images)) for name, images in statistics}
        monkeypatch.setitem(stored_run.record, "contrast_statistics", stored)
    for reverse, (expected, opposite) in enumerate([(T1, T2), (T2, T1)]):
        domain_checks.require_domain(stored_run, Path("a"), expected / 2, reverse)
        with pytest.raises(InputError, match=f"like the {('target', 'source')[reverse]} domain"):
            domain_checks.require_domain(stored_run, Path("a"), opposite / 2, reverse)
    with pytest.raises(InputError, match=r"another modality .* --force"):
        domain_checks.require_domain(stored_run, Path("a"), CT, False)


def test_contrast_decides_where_both_ood_detectors_accept_the_images(stored_run, monkeypatch):
    monkeypatch.setattr(domain_checks, "compute_ood_rate", lambda *_: 0.0)
    domain_checks.require_domain(stored_run, Path("a"), T1, False)
    with pytest.raises(InputError, match="like the target domain"):
        domain_checks.require_domain(stored_run, Path("a"), T2, False)


def test_a_refused_command_changes_no_file(stored_run, data_directory, tmp_path):
    t1, t2, ct = (data_directory / name for name in ("val_t1", "val_t2", "ct"))
    files = [stored_run.directory.model_file, stored_run.directory.record_file]
    contents = [file.read_bytes() for file in files]
    for command, directories, options, message in [
        (workflow.calibrate, (t2, t1), {}, "val_t2 looks like the target"),
        (workflow.calibrate, (t1, t2), {"reverse": True}, "val_t1 looks like the source"),
        (workflow.calibrate, (t1, data_directory / "dim_t1"), {}, "dim_t1 looks like the source"),
        (workflow.calibrate, (t1, t1), {"force": True}, "identical images"),
        (workflow.calibrate, (ct,), {}, "--force"),
        (workflow.distil, (t2,), {}, "val_t2 looks like the target"),
    ]:
        with pytest.raises(InputError, match=message):
            command(stored_run, *directories, export_to=tmp_path, **options)
    assert [file.read_bytes() for file in files] == contents and not list(tmp_path.iterdir())


def test_force_refits_the_ood_detector_to_another_modality(
    stored_run, data_directory, tmp_path, monkeypatch
):
    run = Run(shutil.copytree(stored_run.directory.path, tmp_path / "run"))
    monkeypatch.setattr(refitting, "write_initial_report", lambda *_: None)
    workflow.calibrate(run, data_directory / "ct", export_to=None, force=True)
    assert domain_checks.compute_ood_rate(run, CT, False) < 0.3


def test_the_mean_image_of_one_subject_is_stored_as_block_means(stored_run):
    model = UncertainCycleGAN(size=16, recipe=stored_run.model.recipe)
    domain = Domain(T1[:4], np.zeros(4, int), [], np.arange(4), np.full(4, -1))
    refitting.fit_ood_detector(model, [domain], False, 0.05, SILENT)
    block_means = T1[:4].mean(axis=0).reshape(8, 2, 8, 2).mean(axis=(1, 3))
    expected = np.kron(block_means, np.ones((2, 2)))
    np.testing.assert_allclose(model.directions[0].mean_image.numpy()[..., 0], expected, atol=1e-5)
