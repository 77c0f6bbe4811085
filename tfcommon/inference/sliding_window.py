"""Applies a local function to large images in overlapping tiles, so that memory is bounded."""

from collections.abc import Callable, Mapping

from keras import ops

from tfcommon.types import Tensor

TILE_SIZE = 512


def sliding_window_inference(
    function: Callable[[Tensor], Mapping[str, Tensor]],
    images: Tensor,
    output_channels: Mapping[str, int],
    halo: int,
    size_multiple: int = 1,
) -> dict[str, Tensor]:
    """Equals `function(images)`, if no output pixel depends on an input more than `halo` away.

    Each window extends `halo` beyond the tile that is kept from it, so tiles need no blending and
    have no seams.

    Args:
        function: Maps (n, height, width, channels) to float32 maps of that height and width.
        images: Their sides must divide by `size_multiple`, as must `halo`.
        output_channels: The number of channels of each output of `function`.
        size_multiple: The total stride of `function`. Windows start at its multiples.
    """
    batch_size, height, width, _ = ops.shape(images)
    (row_count, tile_height), (column_count, tile_width) = (
        _divide_side(side, size_multiple) for side in (height, width)
    )

    def compute_tile(index: Tensor) -> dict[str, Tensor]:
        window, offsets = images, []
        for axis, position, tile_side, side in [
            (1, index // column_count, tile_height, height),
            (2, index % column_count, tile_width, width),
        ]:
            window_side = ops.minimum(tile_side + 2 * halo, side)
            start = ops.clip(position * tile_side - halo, 0, side - window_side)
            window = ops.take(window, start + ops.arange(window_side, dtype="int32"), axis=axis)
            kept = position * tile_side - start + ops.arange(tile_side, dtype="int32")
            # The last tile may extend past the image. Its excess is cropped after stitching.
            offsets.append(ops.minimum(kept, window_side - 1))
        outputs = function(window)
        return {
            name: ops.take(ops.take(outputs[name], offsets[0], axis=1), offsets[1], axis=2)
            for name in output_channels
        }

    def stitch_tiles(tiles: Tensor, channels: int) -> Tensor:
        grid = ops.reshape(tiles, (row_count, column_count, -1, tile_height, tile_width * channels))
        shape = (batch_size, row_count * tile_height, column_count * tile_width, channels)
        return ops.reshape(ops.transpose(grid, (2, 0, 3, 1, 4)), shape)[:, :height, :width]

    tiles = map_indices(
        compute_tile, row_count * column_count, dict.fromkeys(output_channels, "float32")
    )
    return {name: stitch_tiles(tiles[name], channels) for name, channels in output_channels.items()}


def map_indices(
    function: Callable[[Tensor], Mapping[str, Tensor]], count: int | Tensor, dtypes: dict[str, str]
) -> dict[str, Tensor]:
    """Stacks the outputs of `function(index)`, which have `dtypes`, one index at a time."""
    if isinstance(count, int):
        outputs = [function(ops.array(index, "int32")) for index in range(count)]
        return {name: ops.stack([output[name] for output in outputs]) for name in dtypes}
    import tensorflow as tf

    signature = {name: tf.as_dtype(dtype) for name, dtype in dtypes.items()}
    return dict(
        tf.map_fn(function, tf.range(count), fn_output_signature=signature, parallel_iterations=1)
    )


def _divide_side(side: int | Tensor, size_multiple: int) -> tuple[Tensor, Tensor]:
    """The number of equal tiles along a side, and their length."""
    count = -(-side // TILE_SIZE)
    return count, -(-side // (count * size_multiple)) * size_multiple
