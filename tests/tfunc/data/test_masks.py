"""Matching lesion masks to scans, and reading them as labels."""

from dataclasses import replace

import nibabel
import numpy as np
import pytest
from PIL import Image

from tfcommon.errors import InputError
from tfcommon.io.scan import Region, Scan, Source
from tfunc import read_scan
from tfunc.data.masks import match_masks, read_mask

AFFINE = np.diag([-1.0, 1.5, 3, 1])
SOURCE = Source(("scan",))


def match_names(directory, source_names, mask_names):
    for name in mask_names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).touch()
    sources = [Source((f"/scans/{name}",), name=name) for name in source_names]
    return [mask.name for mask in match_masks(sources, directory).values()]


def save_volume(path, voxels, affine=AFFINE):
    nibabel.Nifti1Image(voxels, affine).to_filename(path)
    return path


def read_file(path, scan):
    return read_mask(Source((str(path),)), SOURCE, scan)


@pytest.mark.parametrize(
    ("source", "mask"),
    [
        ("a1", "a1.nii.gz"),
        ("a1", "A1_seg.png"),
        ("a1_t1", "a1_t1_lesion_mask.nii"),
        ("BraTS-001-t1n", "BraTS-001-seg.nii.gz"),
        ("a1/t1", "a1/seg.nii.gz"),
    ],
)
def test_masks_match_by_name(tmp_path, source, mask):
    assert match_names(tmp_path, [source], [mask, "a10_seg.png", "a1.json"]) == [mask]


@pytest.mark.parametrize(
    ("sources", "masks", "message"),
    [
        (["a", "b"], ["a.png"], "no mask for /scans/b"),
        (["a_020"], ["a_mask.png"], "no mask"),
        (["a_t1"], ["a_t2.nii"], "no mask"),
        (["a"], ["a.png", "a_seg.png"], "several masks"),
        (["a_left", "a_right"], ["a_seg.png"], "matches both"),
    ],
)
def test_missing_and_ambiguous_masks_are_refused(tmp_path, sources, masks, message):
    with pytest.raises(InputError, match=message):
        match_names(tmp_path, sources, masks)


@pytest.mark.parametrize("plane", ["axial", "sagittal"])
@pytest.mark.parametrize("orientation", [[[0, 1], [1, 1], [2, 1]], [[2, -1], [0, 1], [1, -1]]])
def test_a_mask_in_any_voxel_order_marks_the_same_voxels(tmp_path, rng, plane, orientation):
    labels = rng.choice(np.array([0, 0, 1, 1000], np.int16), (6, 7, 8))
    scan = read_scan(save_volume(tmp_path / "scan.nii", np.float32(labels > 0)), plane)
    nibabel.Nifti1Image(labels, AFFINE).as_reoriented(orientation).to_filename(tmp_path / "m.nii")
    np.testing.assert_array_equal(read_file(tmp_path / "m.nii", scan), scan.pixels[..., 0] > 0.5)


@pytest.mark.parametrize("label", [0, 1])
def test_a_uniform_mask_keeps_its_label(tmp_path, rng, label):
    scan = read_scan(save_volume(tmp_path / "scan.nii", rng.random((6, 7, 8))))
    mask = save_volume(tmp_path / "mask.nii", np.full((6, 7, 8), label, np.uint8))
    assert read_file(mask, scan).sum() == label * 6 * 7 * 8


@pytest.mark.parametrize(
    ("shape", "shift", "value", "message"),
    [
        ((6, 7, 8), 1, 1, "up to 1 mm"),
        ((6, 7, 9), 0, 1, r"are \(9, 7, 6\)"),
        ((6, 7, 8, 2), 0, 1, "4-D"),
        ((6, 7, 8), 0, 0.25, "0.25, but labels are integers"),
    ],
)
def test_an_invalid_volume_is_refused(tmp_path, rng, shape, shift, value, message):
    scan = read_scan(save_volume(tmp_path / "scan.nii", rng.random((6, 7, 8))))
    mask = save_volume(
        tmp_path / "mask.nii", np.full(shape, value, np.float32), AFFINE + shift * np.eye(4, k=3)
    )
    with pytest.raises(InputError, match=f"mask.nii.*{message}"):
        read_file(mask, scan)


def test_raster_labels_are_the_stored_values(tmp_path):
    labels, scan = np.array([[0, 1, 2], [0, 0, 1]], np.uint8), Scan(np.zeros((1, 2, 3, 1)))
    palette_image = Image.fromarray(labels)
    palette_image.putpalette([255, 255, 255, 0, 0, 0, 9, 9, 9])
    opaque_blue = np.dstack([0 * labels, 0 * labels, labels, 0 * labels + 255])
    for image in [palette_image, *map(Image.fromarray, (labels, labels > 0, opaque_blue))]:
        image.save(tmp_path / "mask.png")
        np.testing.assert_array_equal(read_file(tmp_path / "mask.png", scan)[0], labels > 0)
    cropped = replace(
        scan, pixels=scan.pixels[:, :1, 1:], region=Region(slice(1, 2), slice(1, 3), (2, 3))
    )
    assert read_file(tmp_path / "mask.png", cropped).tolist() == [[[False, True]]]
    Image.fromarray(labels).save(tmp_path / "mask.jpg")
    with pytest.raises(InputError, match="JPEG does not preserve labels"):
        read_file(tmp_path / "mask.jpg", scan)
