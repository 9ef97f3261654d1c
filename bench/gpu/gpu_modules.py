"""The networks that are PyTorch modules, which cotan gets only as their ONNX export."""

from itertools import pairwise

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

GROUPS = 32


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()

        def normed(width: int) -> list[nn.Module]:
            return [nn.GroupNorm(GROUPS, width), nn.SiLU(), nn.Conv2d(width, outputs, 3, padding=1)]

        self.branch = nn.Sequential(*normed(inputs), *normed(outputs))
        self.shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.branch(x)


class UNet(nn.Module):
    """As in diffusion models: group norms, strided convolutions down, and repeated pixels up."""

    def __init__(self, widths: tuple[int, ...] = (64, 128, 256, 512)) -> None:
        super().__init__()
        levels = list(pairwise(widths))
        self.stem = nn.Sequential(nn.Conv2d(3, widths[0], 3, padding=1), Residual(widths[0], widths[0]))
        self.down = nn.ModuleList(
            nn.Sequential(nn.Conv2d(narrow, narrow, 3, 2, 1), Residual(narrow, wide)) for narrow, wide in levels
        )
        self.up = nn.ModuleList(Residual(narrow + wide, narrow) for narrow, wide in reversed(levels))
        self.head = nn.Sequential(nn.GroupNorm(GROUPS, widths[0]), nn.SiLU(), nn.Conv2d(widths[0], 3, 3, padding=1))

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.stem(x)]
        for block in self.down:
            skips.append(block(skips[-1]))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([skips.pop(), functional.interpolate(x, scale_factor=2)], 1))
        return self.head(x)


def make_module(name: str) -> nn.Module:
    """The U-Net, or one of timm's models."""
    return UNet() if name == "unet" else timm.create_model(name)
