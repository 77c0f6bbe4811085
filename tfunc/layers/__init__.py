"""Layers that give any Keras 3 model a posterior to sample, and a variance to predict."""

from tfunc.layers.dropconnect import Conv2DDropConnect, DenseDropConnect
from tfunc.layers.flipout import Conv2DFlipout, DenseFlipout
from tfunc.layers.gaussian_head import GaussianHead
from tfunc.layers.instance_norm import InstanceNorm
from tfunc.layers.mc_dropout import MCDropout
from tfunc.layers.stochastic import Stochastic

__all__ = [
    "Conv2DDropConnect",
    "Conv2DFlipout",
    "DenseDropConnect",
    "DenseFlipout",
    "GaussianHead",
    "InstanceNorm",
    "MCDropout",
    "Stochastic",
]
