"""Evaluation with masks and synthetic spots, on translations whose metrics are known."""

import base64
import io
import re
import shutil
from dataclasses import replace

import nibabel
import numpy as np
import pytest
from cli_runner import invoke_command, read_csv
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, stats
from sklearn.metrics import roc_auc_score

from tfaddle_cli.unc import main
from tfcommon.errors import InputError
from tfunc import Run, Translation, metrics, read_scan, workflow
from tfunc.evaluation.baselines import measure_rank_profile, score_rank_baselines
from tfunc.evaluation.lesions import find_lesion_regions
from tfunc.evaluation.statistics import estimate_median
from tfunc.models.run import TranslatedScan
from tfunc.recipes import SIGNALS

NAMES = ("a", "b", "c")
AFFINE = np.diag([1.0, 1, 2, 1])
STANDARD_DEVIATION = 0.1


def invert_contrast(pixels):
    return np.where(pixels > 0.1, 0.9 - 0.6 * pixels, 0).astype(np.float32)


@pytest.fixture(scope="module")
def run(stored_runs, tmp_path_factory):
    path = tmp_path_factory.mktemp("lesions") / "run"
    return Run(shutil.copytree(stored_runs / "tfunc/uninterrupted", path))


@pytest.fixture
def use_translator(run, monkeypatch):
    def replace_network(translate):
        def translate_scans(scans, _):
            for source, scan, *_ in scans:
                variance = np.full_like(scan.pixels, STANDARD_DEVIATION**2 / 2)
                frames = Translation(
                    *(translate(scan.pixels), variance, variance),
                    ood_signals=np.zeros((len(scan.pixels), len(SIGNALS))),
                    ood_score=np.zeros(len(scan.pixels)),
                    anomaly=1 - scan.pixels,
                )
                yield TranslatedScan(source, scan, frames)

        monkeypatch.setattr(run, "translate_scans", translate_scans)

    return replace_network


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Three volumes with lesions of different sizes; the last has none."""
    directory, rng = tmp_path_factory.mktemp("volumes"), np.random.default_rng(0)
    for name, side in zip(NAMES, (6, 12, 0), strict=True):
        brain, lesion = np.zeros((2, 56, 48, 8), bool)
        brain[3:-3, 3:-3], lesion[6 : 6 + side, 6 : 6 + side, 2:6] = True, True
        t1 = brain * (rng.normal(0.6, 0.08, brain.shape) - 0.15 * lesion)
        t2 = brain * (0.9 - t1 + rng.normal(0, 0.08, brain.shape) + 0.1 * lesion)
        for kind, voxels in {"t1": t1, "t2": t2, "masks": 2.0 * lesion}.items():
            (directory / kind).mkdir(exist_ok=True)
            image = nibabel.Nifti1Image(voxels, AFFINE)
            image.to_filename(directory / kind / f"{name}{'_seg' if kind == 'masks' else ''}.nii")
    return directory


def read_case(data, name):
    paths = (f"t1/{name}.nii", f"t2/{name}.nii", f"masks/{name}_seg.nii")
    t1, t2, mask = (read_scan(data / path).pixels[..., 0] for path in paths)
    return t1, t2, mask > 0


def compute_retention(target, output, lesion, foreground):
    shell = (ndimage.distance_transform_cdt(~lesion, "taxicab") <= 6) & ~lesion & foreground
    true, translated = (np.median(x[lesion]) - np.median(x[shell]) for x in (target, output))
    return translated / true


def test_mask_metrics_match_a_direct_computation(run, data, use_translator):
    use_translator(invert_contrast)
    trial = workflow.Trial(data / "t1", data / "t2", masks=data / "masks", show_images=True)
    result = workflow.evaluate(run, trial)
    cases = [read_case(data, name) for name in NAMES]
    errors = [np.abs(t2 - invert_contrast(t1)) for t1, t2, _ in cases]
    assert result.scan_psnr == pytest.approx(
        np.mean([-10 * np.log10(np.mean(error**2)) for error in errors]), abs=1e-4
    )
    assert result.correlation == pytest.approx(
        np.mean([stats.pearsonr(-t1[t1 > 0.1], t2[t1 > 0.1])[0] for t1, t2, _ in cases]), abs=1e-5
    )
    lesions, half_width = result.lesions, stats.norm.ppf(0.95) * STANDARD_DEVIATION
    lesion_errors = [errors[index][cases[index][2]] for index in range(2)]
    expected = {
        "images": 2,
        "retention": np.median(
            [compute_retention(t2, invert_contrast(t1), m, t1 > 0.1) for t1, t2, m in cases[:2]]
        ),
        "mae": 255 * np.mean([error.mean() for error in lesion_errors]),
        "coverage": np.mean([np.mean(error <= half_width) for error in lesion_errors]),
        "width": 255 * 2 * half_width,
        "anomaly_auroc": np.mean(
            [roc_auc_score(m[t1 > 0.1], -t1[t1 > 0.1]) for t1, _, m in cases[:2]]
        ),
    }
    t1, _, mask = np.stack(cases, axis=1)
    expected["pooled_anomaly_auroc"] = roc_auc_score(mask[t1 > 0.1], -t1[t1 > 0.1])
    assert {name: getattr(lesions, name) for name in expected} == pytest.approx(expected, rel=1e-4)
    # These intervals are constant, so the constant interval with their coverage is as wide.
    assert lesions.constant_width == pytest.approx(lesions.width, rel=0.02)
    assert lesions.foreground_constant_width == pytest.approx(lesions.foreground_width, rel=0.02)
    assert result.scan_baselines["copy"]["lesion_retention"] < 0

    page = (run.directory.path / "report.html").read_text()
    strips = re.findall(r'image/png;base64,([^"]+)" alt="">[^:]*, (\w+): .*anomaly, mask<', page)
    sizes = {plane: Image.open(io.BytesIO(base64.b64decode(png))).size for png, plane in strips}
    assert sizes == {"axial": (8 * 56, 48), "coronal": (8 * 56, 16), "sagittal": (8 * 48, 16)}


def test_the_anomaly_map_and_spots_need_no_target(run, data, use_translator, tmp_path):
    use_translator(invert_contrast)
    trial = workflow.Trial(data / "t1", masks=data / "masks", insert_lesions=True)
    (system,) = workflow.compare([run], trial, tmp_path).systems
    assert system["lesions"]["anomaly_auroc"] > 0.85 and system["lesions"]["mae"] is None
    assert all(spots["survived"] == spots["inserted"] > 0 for spots in system["spots"])
    assert len(read_csv(tmp_path / "comparison_files/spots.csv")) == 4
    assert "image/png" not in (tmp_path / "comparison.html").read_text()


def test_spots_below_half_of_their_amplitude_are_lost(run, data, use_translator, monkeypatch):
    monkeypatch.setattr(run, "can_write_report", lambda _: False)
    inputs = []
    use_translator(lambda pixels: inputs.append(pixels) or 0.45 * pixels)
    for seed in (0, 0, 1):
        trial = workflow.Trial(data / "t1/a.nii", draws=workflow.Draws(seed=seed))
        spots = workflow.evaluate(run, replace(trial, insert_lesions=True)).spots
        assert [kind.survival for kind in spots] == [0, 0, 0, 0]
    first, repeated, other = np.split(np.array(inputs), 3)
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)


def test_the_command_reports_on_2d_images(stored_runs, tmp_path):
    brains = stored_runs / "brains"
    path = shutil.copytree(stored_runs / "tfunc/calibrated", tmp_path / "run")
    (masks := tmp_path / "masks").mkdir()
    Image.fromarray(np.pad(np.ones((2, 2), np.uint8), (2, 12))).save(masks / "000_mask.png")
    inputs = [brains / f"test_{contrast}/000.png" for contrast in ("t1", "t2")]
    options = ["--masks", masks, "--insert-lesions", "--samples", 2]
    result = invoke_command(main, "evaluate", path, *inputs, *options)
    assert result["lesions"]["images"] == 1 and result["lesions"]["width"] > 0
    assert sum(spots["inserted"] for spots in result["spots"]) > 0
    assert result["scan_psnr"] == pytest.approx(result["psnr"])
    assert "own mask" in invoke_command(
        main, "evaluate", path, inputs[0], "--masks", brains / "test_t1", code=2
    )


def test_rank_baselines_match_mapped_images_and_exclude_the_own_subject(data):
    cases = [read_case(data, name) for name in NAMES]
    profiles = [
        measure_rank_profile(
            t1[..., None], t2[..., None], t1 > 0.1, find_lesion_regions(mask, t1 > 0.1, True)
        )
        for t1, t2, mask in [*cases[:2], (cases[2][0], cases[2][1] / 2, cases[2][2])]
    ]
    values = score_rank_baselines(profiles, np.array([5, 5, 7]))
    (t1, t2, lesion), reference = cases[0], cases[2][1][cases[2][0] > 0.1] / 2
    foreground = t1 > 0.1
    ranks = (stats.rankdata(t1[foreground]) - 0.5) / foreground.sum()
    for name, levels in {"same_quantile": ranks, "opposite_quantile": 1 - ranks}.items():
        output = np.zeros_like(t2)
        output[foreground] = np.quantile(reference, levels)
        expected = {
            "scan_psnr": -10 * np.log10(np.mean((output - t2) ** 2)),
            "correlation": stats.pearsonr(output[foreground], t2[foreground])[0],
            "lesion_retention": compute_retention(t2, output, lesion, foreground),
        }
        assert {k: values[f"{name} {k}"][0] for k in expected} == pytest.approx(expected, abs=0.02)
    constant_error = np.mean((reference.mean() * foreground - t2) ** 2)
    assert values["constant scan_psnr"][0] == pytest.approx(-10 * np.log10(constant_error), 1e-2)
    assert values["constant correlation"][0] == values["constant lesion_retention"][0] == 0


@given(st.integers(0, 99), st.floats(-0.5, 0.5))
def test_retention_and_spot_response_are_the_gain_of_a_linear_output(seed, gain):
    target, lesion = np.random.default_rng(seed).random((2, 9, 9, 1)) / 4, np.zeros((2, 9, 9), bool)
    lesion[0, 3:5, 3:5] = True
    target[lesion] += 0.5
    shell = metrics.find_lesion_shell(lesion, np.ones_like(lesion), is_volume=False)
    assert not shell[1].any()
    assert metrics.lesion_retention(target, 0.5 + gain * target, lesion, shell) == pytest.approx(
        gain, abs=1e-9
    )
    assert metrics.spot_response(target, gain * target) == pytest.approx(abs(gain))


def test_undefined_metrics_and_invalid_masks(rng):
    target, everywhere = rng.random((1, 8, 8, 1)), np.ones((1, 8, 8), bool)
    flat, lesion = np.full_like(target, 0.3), np.eye(8, dtype=bool)[None]
    assert metrics.correlation(target, flat, everywhere) == 0
    assert np.isnan(metrics.correlation(flat, target, everywhere))
    assert np.isnan(metrics.lesion_retention(flat, target, lesion, ~lesion))
    assert np.isnan(metrics.lesion_retention(target, target, everywhere, ~everywhere))
    with pytest.raises(InputError, match="`foreground` must have"):
        metrics.correlation(target, target, everywhere[0])
    assert estimate_median(np.array([1, np.nan, 2, 90]), np.arange(4)).value == 2
