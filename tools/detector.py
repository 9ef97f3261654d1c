"""A one-stage detector in the manner of YOLO: blocks that split their channels, pools in series, and a pyramid."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


def activated(inputs: int, outputs: int, side: int = 1, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class SplitBlock(nn.Module):
    """Half of the channels go through residual layers, and every stage on their way is joined with the other half."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = activated(inputs, outputs), activated((2 + depth) * half, outputs)
        self.layers = nn.ModuleList(
            nn.Sequential(activated(half, half, 3), activated(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x: Tensor) -> Any:
        parts = list(self.first(x).chunk(2, 1))
        for layer in self.layers:
            parts.append(parts[-1] + layer(parts[-1]))
        return self.last(torch.cat(parts, 1))


class PooledBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = activated(width, width // 2), activated(2 * width, width)

    def forward(self, x: Tensor) -> Any:
        parts = [self.first(x)]
        for _ in range(3):
            parts.append(nn.functional.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """Gives a box and the classes' scores for each cell of three grids."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128, 256), classes: int = 80) -> None:
        super().__init__()
        grids = widths[-3:]
        self.stem, self.pooled = activated(3, widths[0], 3, 2), PooledBlock(widths[-1])
        self.stages = nn.ModuleList(
            nn.Sequential(activated(narrow, wide, 3, 2), SplitBlock(wide, wide, depth))
            for (narrow, wide), depth in zip(pairwise(widths), (1, 2, 2, 1), strict=True)
        )
        self.up = nn.ModuleList(SplitBlock(narrow + wide, narrow) for narrow, wide in pairwise(grids))
        self.shrink = nn.ModuleList(activated(width, width, 3, 2) for width in grids[:-1])
        self.down = nn.ModuleList(SplitBlock(narrow + wide, wide) for narrow, wide in pairwise(grids))
        self.heads = nn.ModuleList(
            nn.Sequential(activated(width, 64, 3), activated(64, 64, 3), nn.Conv2d(64, 4 + classes, 1))
            for width in grids
        )

    def forward(self, x: Tensor) -> Any:
        levels = [self.stem(x)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        levels = [*levels[-3:-1], self.pooled(levels[-1])]
        for index in 1, 0:
            enlarged = nn.functional.interpolate(levels[index + 1], scale_factor=2)
            levels[index] = self.up[index](torch.cat([enlarged, levels[index]], 1))
        for index in 0, 1:
            levels[index + 1] = self.down[index](torch.cat([self.shrink[index](levels[index]), levels[index + 1]], 1))
        cells = torch.cat([head(level).flatten(2) for head, level in zip(self.heads, levels, strict=True)], 2)
        return torch.cat([cells[:, :4], cells[:, 4:].sigmoid()], 1)
