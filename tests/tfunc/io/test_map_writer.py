"""The bit depth and the units of the written maps."""

from types import SimpleNamespace

import highdicom
import imagecodecs
import nibabel
import numpy as np
import pytest
import tifffile
from factories import make_dicom, make_nifti, save_dicom

from tfcommon.io.reader import decode_scan
from tfcommon.io.scan import ReadOptions, Source
from tfunc.io.map_writer import list_map_names, write_maps

VALUES = {"mean": 0.1234, "aleatoric": 0.01, "lower": 0.05, "anomaly": 0.25}


def write_constant_maps(path, bit_depth=None):
    source = Source((str(path),), name="a")
    scan = decode_scan(source, ReadOptions())
    maps = {name: np.full_like(scan.pixels, value) for name, value in VALUES.items()}
    frames = SimpleNamespace(maps=maps, lower=maps["lower"])
    write_maps(path.parent, SimpleNamespace(source=source, scan=scan, frames=frames), bit_depth)
    assert any(name.startswith("a_anomaly") for name in list_map_names(path.parent, source))


@pytest.mark.parametrize("shape", [(6, 8), (6, 8, 3)])
@pytest.mark.parametrize(
    ("dtype", "bit_depth", "white_level"),
    [("uint8", None, 255), ("uint16", None, 65535), ("uint8", 16, 65535), ("uint16", 8, 255)],
)
def test_raster_maps_are_in_the_grey_levels_of_the_mean(
    tmp_path, rng, shape, dtype, bit_depth, white_level
):
    pixels = rng.integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels))
    write_constant_maps(tmp_path / "a.png", bit_depth)
    mean = imagecodecs.png_decode((tmp_path / "a_mean.png").read_bytes())
    assert mean.shape == shape and np.iinfo(mean.dtype).max == white_level
    assert (mean == round(0.1234 * white_level)).all()
    expected = {"aleatoric": 0.01 * white_level**2, "lower": 0.05 * white_level, "anomaly": 0.25}
    for name, value in expected.items():
        np.testing.assert_allclose(tifffile.imread(tmp_path / f"a_{name}.tif"), value, rtol=1e-6)


def test_the_anomaly_map_is_unscaled_in_nifti_and_grey_in_colour_dicom(tmp_path, rng):
    make_nifti(rng.random((3, 6, 8), np.float32)).to_filename(tmp_path / "a.nii")
    write_constant_maps(tmp_path / "a.nii")
    assert (nibabel.load(tmp_path / "a_anomaly.nii.gz").get_fdata() == 0.25).all()
    dataset = make_dicom(rng.integers(256, size=(6, 8, 3), dtype="uint8"), "RGB")
    write_constant_maps(save_dicom(dataset, tmp_path / "a.dcm"))
    image = highdicom.imread(tmp_path / "a_anomaly/00001.dcm")
    assert image.SeriesDescription == "SYNTHETIC anomaly score"
    np.testing.assert_allclose(image.get_frame(1), np.full((6, 8), 0.25), atol=1e-4)
    assert image.pixel_array.max() == 16384
