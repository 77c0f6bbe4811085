"""Input batching and weight validation for `rate` and `translate`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import batched, groupby
from typing import Any

import keras
import numpy as np
from keras import ops

from tfcommon.data.arrays import to_indexable
from tfcommon.errors import InputError, format_quoted
from tfcommon.inference.batching import compile_function
from tfcommon.types import Array, Tensor
from tfcommon.validation import require_not_diverged, to_numeric_array


def iterate_batches(
    source: Any, key: str, image_rank: int, get_batch_size: Callable[[Sequence[int]], int]
) -> Iterator[Array]:
    """Splits images into float32 batches, in their order.

    Args:
        source: An array, or a finite `tf.data.Dataset`, `PyDataset` or generator. Their elements
            are images, batches of images, or the dictionaries and tuples that `fit` takes.
        key: The dictionary entry that holds the images.
        image_rank: The number of axes of one image.
        get_batch_size: Validates the shape of a batch, and returns the batch size to use.
    """
    if not (isinstance(source, keras.utils.PyDataset | Iterator) or hasattr(source, "cardinality")):
        images = to_indexable(source)
        size = require_positive_batch_size(get_batch_size(images.shape))
        for start in range(0, len(images), size):
            yield images[start : start + size].astype(np.float32)
        return
    is_empty = True
    for shape, same_shape_images in groupby(_iterate_images(source, key, image_rank), np.shape):
        size = require_positive_batch_size(get_batch_size((1, *shape)))
        for batch in batched(same_shape_images, size, strict=False):
            is_empty = False
            yield np.array(batch, np.float32)
    if is_empty:
        raise InputError("Expected at least one image, but the dataset is empty.")


def require_valid_weights(model: keras.Model, layers: Sequence[keras.Layer]) -> None:
    """Raises if `layers` have NaN weights, which ReLU and max pooling can mask in the output."""
    # A model that builds itself at its first call has more weights afterwards.
    key = tuple((layer, layer.built) for layer in layers)
    total = compile_function(model, partial(_sum_weights, layers), key)()
    require_not_diverged(ops.convert_to_numpy(total))


def _sum_weights(layers: Sequence[keras.Layer]) -> Tensor:
    weights = (weight for layer in layers for weight in layer.weights)
    return sum((ops.sum(ops.cast(weight, "float32")) for weight in weights), ops.zeros(()))


def _iterate_images(dataset: Iterable[Any], key: str, image_rank: int) -> Iterator[Array]:
    if _is_infinite(dataset):
        raise InputError("The dataset is infinite. Remove `repeat()`, or limit it with `take(n)`.")
    for element in dataset:
        inputs = element[0] if isinstance(element, tuple) else element
        if isinstance(inputs, Mapping):
            if key not in inputs:
                raise InputError(
                    f'Dataset elements need the key "{key}", not {format_quoted(inputs)}.'
                )
            inputs = inputs[key]
        images = to_numeric_array("Images", inputs)
        yield from images if images.ndim > image_rank else [images]


def _is_infinite(dataset: Any) -> bool:
    if isinstance(dataset, keras.utils.PyDataset):
        return dataset.num_batches is None
    # -1 is `tf.data.INFINITE_CARDINALITY`.
    return hasattr(dataset, "cardinality") and bool(dataset.cardinality() == -1)


def require_positive_batch_size(batch_size: int) -> int:
    if batch_size < 1:
        raise InputError(f"`batch_size` must be positive, not {batch_size}.")
    return batch_size
