"""`tfunc` on NIfTI files and DICOM series."""

import json
import zipfile
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import nibabel
import numpy as np
import pydicom
import pytest
from cli_runner import get_column, invoke_command, read_csv
from factories import make_nifti, write_series
from PIL import Image
from scipy import ndimage

from tfaddle_cli.unc import main
from tfcommon.data.loader import DEFAULT_FILES, ImageLoader
from tfunc import Run, Volumes, read_scan
from tfunc.data.phantoms import draw_brain
from tfunc.io.domains import load_domains
from tfunc.recipes import DEFAULT, RECIPES

tfunc = partial(invoke_command, main)
SPACING = (4.0, 4.0, 5.0)


def make_head_volume(rng, contrast, slices=4):
    """Returns `slices` brain slices, with a noise-only and an all-zero slice at each end."""
    brains = np.array([draw_brain(rng, 32)[contrast][..., 0] for _ in range(slices)])
    background = np.abs(rng.normal(0, 0.01, (1, 32, 32)))
    stack = np.concatenate([0 * background, background, brains, background, 0 * background])
    return (rng.uniform(500, 3000) * stack).astype(np.int16)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rng, root = np.random.default_rng(0), tmp_path_factory.mktemp("Doe_Jane")
    (root / "t1").mkdir()
    for subject in range(10):
        for visit in "ab":
            image = make_nifti(
                make_head_volume(rng, "t1"),
                spacing=SPACING,
                orientation=["RAS", "PSR"][subject % 2],
            )
            image.to_filename(root / "t1" / f"sub-{subject}_ses-{visit}_T1w.nii.gz")
            tags = {
                "PatientID": f"MRN77{subject}",
                "PatientName": "Doe^Jane",
                "StudyDate": "19990817",
            }
            write_series(
                root / "t2" / f"{visit}{subject}",
                make_head_volume(rng, "t2"),
                spacing=SPACING,
                **tags,
            )
    run_path = root / "run"
    with patch.dict(RECIPES, default=replace(DEFAULT, student_share=0)):
        tfunc(
            "train",
            root / "t1",
            root / "t2",
            "--out",
            run_path,
            "--no-export",
            "--epochs",
            12,
        )
    return run_path


def test_empty_slices_are_excluded_and_subjects_are_identified(run):
    record = json.loads((run / "run.json").read_text())
    for domain in ("source", "target"):
        assert [record["counts"][domain + key] for key in ("", "_subjects")] == [80, 10]
    assert record["preprocessing"]["spacing"] == pytest.approx(4)


def test_another_visit_of_a_bids_subject_counts_as_that_subject(run, tmp_path, notes):
    directories = tmp_path / "t1", tmp_path / "t2"
    for directory in directories:
        rng = np.random.default_rng(7)
        directory.mkdir()
        make_nifti(make_head_volume(rng, directory.name), spacing=SPACING).to_filename(
            directory / "sub-3_ses-c.nii"
        )
    assert "--allow-seen" in tfunc("evaluate", run, *directories, code=2)
    training_directories = run.parent / "t1", run.parent / "t2"
    data = load_domains(
        *training_directories, directories, None, DEFAULT, ImageLoader(DEFAULT_FILES, notes)
    )
    assert (data.counts["source"], data.counts["source_subjects"]) == (72, 9)


def test_no_name_id_date_or_path_is_stored(run):
    with zipfile.ZipFile(run / "model.keras") as archive:
        stored_bytes = b"".join(archive.read(name) for name in archive.namelist())
    stored_bytes += b"".join(file.read_bytes() for file in run.rglob("*") if file.is_file())
    assert not [
        text for text in (b"Doe^", b"Doe_", b"MRN77", b"19990817", b"sub-1") if text in stored_bytes
    ]


@pytest.fixture(scope="module")
def translated(run):
    """One oblique, asymmetric head, as NIfTI in two orientations and as DICOM."""
    slices, input_directory = (
        make_head_volume(np.random.default_rng(5), "t1")[:-1, 1:, 2:],
        run.parent / "given",
    )
    slices[2:6, 8:12, 8:12] //= 4
    files = write_series(
        input_directory / "dicom",
        slices,
        spacing=SPACING,
        PatientID="new",
        PatientName="Müller",
        SpecificCharacterSet="ISO_IR 100",
        FrameOfReferenceUID="1.2.9",
    )
    for orientation in ("LPS", "IRA"):
        make_nifti(slices, spacing=SPACING, orientation=orientation).to_filename(
            input_directory / f"{orientation}.nii"
        )
    tfunc("translate", run, input_directory, "--out", run.parent / "made")
    return input_directory, run.parent / "made", files


@pytest.mark.parametrize("kind", ["mean", "aleatoric", "epistemic"])
def test_each_patient_coordinate_gets_the_same_value_in_every_format(translated, kind):
    input_directory, output_directory, files = translated
    volumes = [nibabel.load(output_directory / f"{name}_{kind}.nii.gz") for name in ("LPS", "IRA")]
    for volume, name in zip(volumes, ("LPS", "IRA"), strict=True):
        original = nibabel.load(input_directory / f"{name}.nii")
        assert volume.shape == original.shape and volume.get_data_dtype() == np.float32
        np.testing.assert_array_equal(volume.affine, original.affine)
    sources = {dataset.SOPInstanceUID: dataset for dataset in map(pydicom.dcmread, files)}
    for image in map(pydicom.dcmread, (output_directory / f"dicom_{kind}").iterdir()):
        source = sources.pop(image.SourceImageSequence[0].ReferencedSOPInstanceUID)
        assert image.ImagePositionPatient == source.ImagePositionPatient
        assert image.SeriesInstanceUID != source.SeriesInstanceUID
        assert image.SOPInstanceUID != source.SOPInstanceUID
        assert (image.StudyInstanceUID, image.PatientName) == (source.StudyInstanceUID, "Müller")
        assert image.ImageType[0] == "DERIVED" and "SYNTHETIC" in image.SeriesDescription
        # PS3.3 C.7.6.2.1.1 defines the patient coordinates of each pixel.
        steps = np.reshape(image.ImageOrientationPatient, (2, 3))[::-1] * np.c_[image.PixelSpacing]
        coordinates = np.indices((image.Rows, image.Columns)).transpose(1, 2, 0) @ steps
        coordinates = (coordinates + image.ImagePositionPatient) * (-1, -1, 1)
        for volume in volumes:
            voxels = np.rint(
                nibabel.affines.apply_affine(np.linalg.inv(volume.affine), coordinates)
            )
            expected = volume.get_fdata()[tuple(voxels.astype(int).transpose(2, 0, 1))]
            slope = float(image.RealWorldValueMappingSequence[0].RealWorldValueSlope)
            np.testing.assert_allclose(image.pixel_array * slope, expected, atol=2 * slope)
    assert not sources


def test_the_translation_is_aligned_with_its_input_and_empty_slices_are_not_flagged(
    run, translated
):
    input_directory, output_directory, _ = translated
    pixels, mean = (
        read_scan(input_directory / "LPS.nii").pixels,
        nibabel.load(output_directory / "LPS_mean.nii.gz").get_fdata(),
    )
    np.testing.assert_allclose(
        mean.T[2:6],
        Run(run).model.translate(Volumes(pixels), scaled_size=(31, 30)).mean[2:6, ..., 0],
        atol=1e-4,
    )
    assert not mean[..., [0, 1, 6]].any()
    rows = [
        row for row in read_csv(output_directory / "slices.csv") if row["input"].endswith("IRA.nii")
    ]
    assert [row["empty"] == "true" for row in rows] == [True] + [False] * 4 + [True] * 2
    assert {row["ood"] for row in rows if row["empty"] == "true"} == {"false"}
    scores = read_csv(output_directory / "scores.csv")
    assert get_column(scores, "ood_score") == pytest.approx(
        np.quantile(get_column(rows[1:5], "ood_score"), 0.75), rel=1e-3
    )


def test_a_finer_or_wider_scan_is_resampled_to_the_training_spacing(run, tmp_path, rng):
    slices = make_head_volume(rng, "t1")
    variants = {
        "plain": (slices, SPACING),
        "fine": (slices.repeat(2, axis=2), (4, 2, 5)),
        "wide": (np.pad(slices, [(0, 0), (0, 0), (4, 4)]), SPACING),
        "wrong": (make_head_volume(rng, "t2"), SPACING),
    }
    for name, (volume, spacing) in variants.items():
        make_nifti(volume, spacing=spacing).to_filename(tmp_path / f"{name}.nii")
    fine, plain, wide, wrong_contrast = Run(run).translate_files(tmp_path)
    smooth = partial(ndimage.uniform_filter, size=(1, 3, 3, 1))
    for mean in (fine.frames.mean[:, :, ::2], wide.frames.mean[:, :, 4:-4]):
        assert np.corrcoef(smooth(mean).ravel(), smooth(plain.frames.mean).ravel())[0, 1] > 0.95
    assert wide.ood_score == pytest.approx(plain.ood_score, rel=0.05)
    assert wrong_contrast.ood and wrong_contrast.ood_score > 3 * plain.ood_score


def test_evaluate_takes_volumes_and_refuses_unaligned_pairs_and_seen_patients(
    run, translated, tmp_path
):
    input_directory, output_directory, _ = translated
    assert "identical images" in tfunc(
        "evaluate", run, input_directory / "dicom", input_directory / "IRA.nii", code=2
    )
    slices, target = (
        make_head_volume(np.random.default_rng(5), "t2")[:-1, 1:, 2:],
        tmp_path / "t2.nii",
    )
    make_nifti(slices, spacing=SPACING, orientation="IRA").to_filename(target)
    result = tfunc("evaluate", run, input_directory / "dicom", target)
    mean, expected = (
        nibabel.load(output_directory / "LPS_mean.nii.gz").get_fdata().T[2:6],
        read_scan(target).pixels[2:6, ..., 0],
    )
    assert result["mae"] == pytest.approx(255 * np.abs(mean - expected).mean(), rel=1e-3)
    image = nibabel.load(target)
    moved_affine = image.affine + 90 * np.eye(4, k=3)
    nibabel.Nifti1Image(image.dataobj, moved_affine, image.header).to_filename(
        tmp_path / "moved.nii"
    )
    assert "must be aligned" in tfunc(
        "evaluate", run, input_directory / "dicom", tmp_path / "moved.nii", code=2
    )
    seen_directory = tmp_path / "seen"
    for subject in (0, 1):
        write_series(
            seen_directory / str(subject),
            make_head_volume(np.random.default_rng(subject), "t1"),
            spacing=SPACING,
            PatientID=f"MRN77{subject}",
        )
    assert "was trained on" in tfunc("evaluate", run, seen_directory, code=2)


def test_a_multipage_tiff_gives_multipage_outputs(run, tmp_path, rng):
    import tifffile

    first, second = (Image.fromarray(page) for page in rng.integers(0, 256, (2, 20, 30), np.uint8))
    first.save(tmp_path / "a.tif", save_all=True, append_images=[second])
    tfunc("translate", run, tmp_path / "a.tif", "--out", tmp_path / "made")
    assert tifffile.imread(tmp_path / "made" / "a_epistemic.tif").shape == (2, 20, 30)


def test_a_run_without_pairs_or_a_student_offers_neither(run, translated, tmp_path):
    input_directory, output_directory, _ = translated
    assert not list(output_directory.glob("*_lower*"))
    image = pydicom.dcmread(next((output_directory / "dicom_aleatoric").iterdir()))
    assert "uncalibrated" in image.SeriesDescription
    assert "tfunc distil" in tfunc(
        "translate", run, input_directory, "--out", tmp_path, "--fast", code=2
    )
