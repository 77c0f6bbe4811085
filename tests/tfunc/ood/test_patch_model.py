import numpy as np

from tfunc.ood.patch_model import PatchModel


def test_a_fold_is_scored_by_the_other_folds(rng):
    """Noise of 4 times the variance has an energy of 4 only if the fit excludes it."""
    folds = np.arange(20) % 2
    deviations = np.where(folds, 0.1, 0.05)[:, None, None, None]
    images = rng.normal(0.5, deviations, (20, 32, 32, 1)).astype("float32")
    model = PatchModel((32, 32, 1), 1)
    out_of_fold = model.adapt(images, folds)["regions"]
    in_sample = np.array(model(images)["regions"])
    assert abs(in_sample.mean()) < 0.2
    assert out_of_fold[folds == 1].mean() > in_sample[folds == 1].mean() + np.log(2)
