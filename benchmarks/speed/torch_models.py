"""The default networks of both libraries, in PyTorch."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import BatchNorm2d as Norm
from torch.nn.functional import dropout2d, interpolate, max_pool2d

from tfaddle.backbones import read_weights
from tfunc.networks.architectures import count_downsamplings
from tfunc.recipes import DEFAULT


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        stride = width // in_channels
        self.conv1, self.bn1 = nn.Conv2d(in_channels, width, 3, stride, 1, bias=False), Norm(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), Norm(width)
        shortcut = nn.Conv2d(in_channels, width, 1, stride, bias=False), Norm(width)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class Backbone(nn.Module):
    """A ResNet-18 with timm's module names, so that it loads timm's weights."""

    def __init__(self, stages: int = 3, frozen: bool = True, weights: bool = True) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), Norm(64)
        self.stages = []
        for stage_number, width in enumerate([64, 128, 256, 512][:stages], start=1):
            self.stages.append(
                nn.Sequential(BasicBlock(max(64, width // 2), width), BasicBlock(width, width))
            )
            self.add_module(f"layer{stage_number}", self.stages[-1])
        if weights:
            pretrained_weights = read_weights("imagenet")
            self.load_state_dict(
                {name: torch.tensor(pretrained_weights[name]) for name in self.state_dict()}
            )
        self.frozen_modules = [self.conv1, self.bn1, self.layer1] if frozen else []
        for module in self.frozen_modules:
            module.requires_grad_(False)
        for name, values in {
            "input_mean": (0.485, 0.456, 0.406),
            "input_std": (0.229, 0.224, 0.225),
        }.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)
        self.to(memory_format=torch.channels_last)

    def train(self, mode: bool = True) -> Backbone:
        super().train(mode)
        for module in self.frozen_modules:
            module.eval()
        return self

    def forward(self, images: Tensor) -> Tensor:
        x = ((images - self.input_mean) / self.input_std).permute(0, 3, 1, 2)
        x = max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        for stage in self.stages:
            x = stage(x)
        return x.mean((2, 3))

    @torch.no_grad()
    def extract_features(self, images: np.ndarray, views: int) -> Tensor:
        """Returns the pooled features, averaged over the first `views` flips."""
        self.eval()
        flips = [(), (2,), (1,), (1, 2)][:views]
        batches = torch.from_numpy(images).split(32)
        return torch.cat([sum(self(x.flip(axes)) for axes in flips) / views for x in batches])


def build_conv_block(in_channels: int, width: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(in_channels, width, 3, stride, 1), nn.ReLU(True))


class Generator(nn.Module):
    """The default recipe's generator."""

    def __init__(self, size: int) -> None:
        super().__init__()
        levels = range(count_downsamplings(DEFAULT, size) + 1)
        widths = [DEFAULT.width * min(2**level, 4) for level in levels]
        self.stem, self.head = build_conv_block(3, widths[0]), nn.Conv2d(widths[0], 2, 1)
        self.down = nn.ModuleList(build_conv_block(a, b, 2) for a, b in pairwise(widths))
        self.bottleneck = build_conv_block(widths[-1], widths[-1])
        self.up = nn.ModuleList(nn.Conv2d(b, a, 1, bias=False) for a, b in pairwise(widths))
        self.decoder_blocks = nn.ModuleList(build_conv_block(w, w) for w in widths[:-1])
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x, skips = self.stem(torch.cat([x, (4 * x).sin(), (4 * x).cos()], 1)), []
        for down in self.down:
            skips.append(x)
            x = down(x)
        x = self.bottleneck(dropout2d(x, DEFAULT.dropout))
        for up, block, skip in reversed(
            list(zip(self.up, self.decoder_blocks, skips, strict=True))
        ):
            x = block(interpolate(up(x), scale_factor=2) + skip)
        mean, raw_variance = self.head(x).float().chunk(2, 1)
        return mean.tanh(), (10.6 * raw_variance.sigmoid() - 9.2).exp()


def build_discriminator() -> nn.Module:
    widths, layers = [1, *(DEFAULT.critic_width * 2**level for level in range(3))], []
    for in_channels, width in pairwise(widths):
        layers += [nn.Conv2d(in_channels, width, 4, 2, 1), nn.LeakyReLU(0.2, True)]
    return nn.Sequential(*layers, nn.Conv2d(widths[-1], 1, 3, 1, 1)).to(
        memory_format=torch.channels_last
    )
