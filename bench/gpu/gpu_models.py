"""The networks of the GPU benchmarks that are not timm's. cotan gets each as PyTorch's export of it."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

TABLE_SPREAD = 0.02  # of an embedding's first values


def embedding(rows: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(TABLE_SPREAD * torch.randn(rows, width), freeze=False)


def mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int, is_causal: bool = False) -> None:
        super().__init__()
        self.heads, self.is_causal = heads, is_causal
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, 2))
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=self.is_causal)
        return self.out(mixed.transpose(1, 2).flatten(2))


def feed_forward(width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, is_causal: bool) -> None:
        super().__init__()
        self.first_norm, self.attention = nn.LayerNorm(width), SelfAttention(width, heads, is_causal)
        self.second_norm, self.feed_forward = nn.LayerNorm(width), feed_forward(width)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = x + self.attention(self.first_norm(x), mask)
        return x + self.feed_forward(self.second_norm(x))


class Encoder(nn.Module):
    """Gives each token's features. Where `is_real` is 0, a token is padding."""

    is_causal = False

    def __init__(self, depth: int, width: int, heads: int, vocabulary: int, length: int) -> None:
        super().__init__()
        self.tokens = embedding(vocabulary, width)
        self.positions = nn.Parameter(TABLE_SPREAD * torch.randn(length, width))
        self.blocks = nn.ModuleList(Block(width, heads, self.is_causal) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, is_real: Tensor | None = None) -> Tensor:
        x = self.tokens(tokens) + self.positions
        mask = None if is_real is None else is_real.bool()[:, None, None]
        for block in self.blocks:
            x = block(x, mask)
        return self.norm(x)


class Gpt(Encoder):
    is_causal = True

    def forward(self, tokens: Tensor, is_real: Tensor | None = None) -> Tensor:
        return functional.linear(super().forward(tokens, is_real), self.tokens.weight)


class Bert(nn.Module):
    """Of BERT-base's size, and classifies a text by its first token."""

    def __init__(self, length: int, classes: int) -> None:
        super().__init__()
        self.encoder, self.head = Encoder(12, 768, 12, 30522, length), nn.Linear(768, classes)

    def forward(self, tokens: Tensor, is_real: Tensor) -> Tensor:
        return self.head(self.encoder(tokens, is_real)[:, 0])


def modulated(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


class DitBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(width, 6 * width)
        self.attention, self.feed_forward = SelfAttention(width, heads), feed_forward(width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        by = self.modulation(condition).chunk(6, -1)
        x = x + by[2] * self.attention(modulated(x, by[0], by[1]))
        return x + by[5] * self.feed_forward(modulated(x, by[3], by[4]))


class Dit(nn.Module):
    def __init__(self, length: int, patch: int, width: int) -> None:
        super().__init__()
        self.patches, self.head = nn.Linear(patch, width), nn.Linear(width, patch)
        self.positions = nn.Parameter(TABLE_SPREAD * torch.randn(length, width))
        self.blocks = nn.ModuleList(DitBlock(width, 6) for _ in range(12))
        self.modulation = nn.Linear(width, 2 * width)

    def forward(self, patches: Tensor, condition: Tensor) -> Tensor:
        x, condition = self.patches(patches) + self.positions, functional.silu(condition)[:, None]
        for block in self.blocks:
            x = block(x, condition)
        return self.head(modulated(x, *self.modulation(condition).chunk(2, -1)))


class Residual(nn.Module):
    def __init__(self, *branch: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.branch(x)


class UNet(nn.Module):
    """As in diffusion models: group norms, strided convolutions down, and repeated pixels up."""

    def __init__(self, widths: tuple[int, ...] = (64, 128, 256, 512)) -> None:
        super().__init__()

        def normed(inputs: int, outputs: int) -> list[nn.Module]:
            return [nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)]

        def block(inputs: int, outputs: int) -> Residual:
            shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else None
            return Residual(*normed(inputs, outputs), *normed(outputs, outputs), shortcut=shortcut)

        levels = list(pairwise(widths))
        self.stem = nn.Sequential(nn.Conv2d(3, widths[0], 3, padding=1), block(widths[0], widths[0]))
        self.down = nn.ModuleList(
            nn.Sequential(nn.Conv2d(narrow, narrow, 3, 2, 1), block(narrow, wide)) for narrow, wide in levels
        )
        self.up = nn.ModuleList(block(narrow + wide, narrow) for narrow, wide in reversed(levels))
        self.head = nn.Sequential(*normed(widths[0], 3))

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.stem(x)]
        for block in self.down:
            skips.append(block(skips[-1]))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([skips.pop(), functional.interpolate(x, scale_factor=2)], 1))
        return self.head(x)


class UNet3d(nn.Module):
    """As for medical scans: instance norms, max pools down, and transposed convolutions up."""

    def __init__(self, classes: int, widths: tuple[int, ...] = (32, 64, 128)) -> None:
        super().__init__()

        def normed(inputs: int, outputs: int) -> list[nn.Module]:
            return [nn.Conv3d(inputs, outputs, 3, padding=1), nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU()]

        def block(inputs: int, outputs: int) -> nn.Sequential:
            return nn.Sequential(*normed(inputs, outputs), *normed(outputs, outputs))

        levels = list(pairwise(widths))
        self.stem, self.head = block(1, widths[0]), nn.Conv3d(widths[0], classes, 1)
        self.down = nn.ModuleList(nn.Sequential(nn.MaxPool3d(2), block(narrow, wide)) for narrow, wide in levels)
        self.widen = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in reversed(levels))
        self.up = nn.ModuleList(block(2 * narrow, narrow) for narrow, _ in reversed(levels))

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.stem(x)]
        for block in self.down:
            skips.append(block(skips[-1]))
        x = skips.pop()
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([skips.pop(), widen(x)], 1))
        return self.head(x)


def cyclegan() -> nn.Sequential:
    """The generator, with six blocks: mirrored edges, instance norms, and transposed convolutions up."""

    def mirrored(inputs: int, outputs: int, side: int) -> list[nn.Module]:
        return [nn.ReflectionPad2d(side // 2), nn.Conv2d(inputs, outputs, side)]

    def activated(width: int) -> list[nn.Module]:
        return [nn.InstanceNorm2d(width), nn.ReLU()]

    layers = [*mirrored(3, 64, 7), *activated(64)]
    for width in 128, 256:
        layers += [nn.Conv2d(width // 2, width, 3, 2, 1), *activated(width)]
    for _ in range(6):
        layers += [Residual(*mirrored(256, 256, 3), *activated(256), *mirrored(256, 256, 3), nn.InstanceNorm2d(256))]
    for width in 128, 64:
        layers += [nn.ConvTranspose2d(2 * width, width, 3, 2, 1, output_padding=1), *activated(width)]
    return nn.Sequential(*layers, *mirrored(64, 3, 7), nn.Tanh())


def vocoder(bands: int) -> nn.Sequential:
    """After HiFi-GAN: from a spectrogram to 256 times as many samples, by transposed and dilated 1-D convolutions."""

    def dilated(width: int, dilation: int) -> list[nn.Module]:
        return [nn.LeakyReLU(0.1), nn.Conv1d(width, width, 7, padding=3 * dilation, dilation=dilation)]

    layers: list[nn.Module] = [nn.Conv1d(bands, 512, 7, padding=3)]
    for width, factor in (256, 8), (128, 8), (64, 4):
        layers += [nn.LeakyReLU(0.1), nn.ConvTranspose1d(2 * width, width, 2 * factor, factor, factor // 2)]
        layers += [Residual(*dilated(width, dilation), *dilated(width, 1)) for dilation in (1, 3)]
    return nn.Sequential(*layers, nn.LeakyReLU(0.1), nn.Conv1d(64, 1, 7, padding=3), nn.Tanh())


class Segmenter(nn.Module):
    """A feature pyramid: average pools down, bilinear resizing up, and a class for each pixel."""

    def __init__(self, classes: int, widths: tuple[int, ...] = (64, 128, 256), pyramid: int = 128) -> None:
        super().__init__()

        def normed(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
            convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
            return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

        self.stem = normed(3, widths[0], 2)
        self.down = nn.ModuleList(
            nn.Sequential(nn.AvgPool2d(2), normed(narrow, wide), normed(wide, wide))
            for narrow, wide in pairwise((widths[0], *widths))
        )
        self.across = nn.ModuleList(nn.Conv2d(width, pyramid, 1) for width in widths)
        self.head = nn.Sequential(normed(pyramid, pyramid), nn.Conv2d(pyramid, classes, 1))

    def forward(self, x: Tensor) -> Tensor:
        x, levels = self.stem(x), []
        for block, across in zip(self.down, self.across, strict=True):
            x = block(x)
            levels.append(across(x))
        x = levels.pop()
        while levels:
            x = levels.pop() + functional.interpolate(x, scale_factor=2, mode="bilinear")
        return functional.interpolate(self.head(x), scale_factor=4, mode="bilinear")


class Tagger(nn.Module):
    """Two recurrent layers, and a class for each step."""

    def __init__(self, kind: type[nn.LSTM | nn.GRU], width: int, classes: int) -> None:
        super().__init__()
        self.layers, self.head = kind(width, width, num_layers=2, batch_first=True), nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(x)[0])


class Recommender(nn.Module):
    """Large tables for users and for items. A user is also known by the mean of the items seen before."""

    def __init__(self, rows: int, width: int = 64) -> None:
        super().__init__()
        self.users, self.items = embedding(rows, width), embedding(rows, width)
        self.head = mlp(4 * width, 1024, 512, 2)

    def forward(self, users: Tensor, items: Tensor, seen: Tensor) -> Tensor:
        user, item = self.users(users), self.items(items)
        return self.head(torch.cat([user, item, user * item, self.items(seen).mean(1)], 1))
