"""Makes a step on several replicas equal to the step of one device on the global batch."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import keras
from keras import ops

from tfcommon.keras_internals import flatten_layers, get_distribute_strategy, get_seed_generators
from tfcommon.types import Tensor

_replica_weight: ContextVar[Tensor | None] = ContextVar("replica_weight", default=None)


class ReplicaSeedGenerator(keras.random.SeedGenerator):
    """Offsets each seed by the replica id, because all replicas start with the same state."""

    def next(self, ordered: bool = True) -> Tensor:
        return _generate_replica_seed(self, ordered)


def offset_seeds_by_replica(model: keras.Model) -> None:
    """Makes each stock seed generator in `model`, a backbone's too, differ between replicas."""
    for layer in flatten_layers(model):
        for generator in get_seed_generators(layer):
            if type(generator) is keras.random.SeedGenerator:
                # A built layer accepts no new generator, and checkpoints hold this one's state.
                generator.next = partial(_generate_replica_seed, generator)


def count_replicas(model: keras.Model) -> int:
    strategy = get_distribute_strategy(model)
    return strategy.num_replicas_in_sync if strategy else 1


def run_replica_step(model: keras.Model, step: Callable[..., Any], *args: Any) -> Any:
    """Runs `step(*args)` on this replica's shard, and sets the weight for `weight_replica_loss`.

    The last batch can leave a shard empty, for which oneDNN returns the wrong shape. Such a shard
    is padded with one example of the largest, which affects neither the gradient nor the logs.
    """
    if not (replica := _get_replica_context()):
        return step(*args)
    (data,) = args
    replica_count = count_replicas(model)
    replica_mask = ops.one_hot(replica.replica_id_in_sync_group, replica_count, dtype="float32")
    shard_size = ops.cast(ops.shape(keras.tree.flatten(data)[0])[0], "float32")
    shard_sizes = replica.all_reduce("SUM", replica_mask * shard_size)
    is_largest, is_empty = replica_mask[ops.argmax(shard_sizes)], ops.equal(shard_size, 0)

    def pad_if_empty(tensor: Tensor) -> Tensor:
        first_example = ops.sum(ops.cast(tensor[:1], "float32"), axis=0, keepdims=True)
        padding = ops.cast(replica.all_reduce("SUM", first_example * is_largest), tensor.dtype)
        return ops.concatenate([tensor, padding[: ops.cast(is_empty, "int32")]])

    previous_metrics = [(variable, ops.copy(variable)) for variable in model.metrics_variables]
    token = _replica_weight.set(shard_size * replica_count / ops.sum(shard_sizes))
    try:
        logs = step(keras.tree.map_structure(pad_if_empty, data, none_is_leaf=False))
    finally:
        _replica_weight.reset(token)
    for variable, value in previous_metrics:
        variable.assign(ops.where(is_empty, value, variable))
    return logs


def weight_replica_loss(loss: Tensor, is_mean: bool = True) -> Tensor:
    """`loss`, with its gradient weighted by this replica's fraction of the global batch.

    Keras weights all replicas equally, which is wrong when a batch does not divide evenly. The
    value is unchanged, because the logs already weight it by the number of examples.
    """
    if (weight := _replica_weight.get()) is None:
        return loss
    weight = weight if is_mean else ops.sign(weight)
    return loss + ops.cast(weight - 1, loss.dtype) * (loss - ops.stop_gradient(loss))


def sum_over_replicas(values: Tensor) -> Tensor:
    """The differentiable sum of every replica's `values`, for a statistic of the global batch."""
    replica = _get_replica_context()
    return replica.all_reduce("SUM", values) if replica else values


def is_replicated() -> bool:
    """Whether this code runs in the scope of a strategy with several replicas."""
    if keras.config.backend() != "tensorflow":
        return False
    import tensorflow as tf

    return tf.distribute.get_strategy().num_replicas_in_sync > 1


def _generate_replica_seed(generator: keras.random.SeedGenerator, ordered: bool = True) -> Tensor:
    seed = keras.random.SeedGenerator.next(generator, ordered)
    if replica := _get_replica_context():
        seed += ops.cast(replica.replica_id_in_sync_group, seed.dtype) * [982_451_653, 0]
    return seed


def _get_replica_context() -> Any:
    """The context of the running replica, or None if there is only one."""
    if not is_replicated():
        return None
    import tensorflow as tf

    return tf.distribute.get_replica_context()
