"""Convolutional networks of many kinds, with seeded weights, for `benchmarks.models.architectures`."""

import torch
from torch import nn
from torch.nn import functional


def unit(inputs, outputs, kernel=3, stride=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class UNet(nn.Module):
    def __init__(self, inputs=3, widths=(20, 40, 80, 160), outputs=5):
        super().__init__()
        width, *deeper = widths
        self.down = nn.Sequential(unit(inputs, width), unit(width, width))
        self.inner = UNet(width, deeper, None) if deeper else None
        if deeper:
            self.grow = nn.ConvTranspose2d(deeper[0], width, 2, 2)
            self.up = nn.Sequential(unit(2 * width, width), unit(width, width))
        self.head = nn.Conv2d(width, outputs, 1) if outputs else nn.Identity()

    def forward(self, x):
        x = self.down(x)
        if self.inner:
            x = self.up(torch.cat([x, self.grow(self.inner(functional.max_pool2d(x, 2)))], 1))
        return self.head(x)


class PartialStage(nn.Module):
    """Half the channels pass through residual pairs, and every result is concatenated."""

    def __init__(self, inputs, outputs, pairs):
        super().__init__()
        half = outputs // 2
        self.first = unit(inputs, outputs, 1, activation=nn.SiLU)
        self.pairs = nn.ModuleList(
            nn.Sequential(*(unit(half, half, activation=nn.SiLU) for _ in range(2))) for _ in range(pairs)
        )
        self.last = unit((2 + pairs) * half, outputs, 1, activation=nn.SiLU)

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        for pair in self.pairs:
            parts.append(parts[-1] + pair(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """A one-stage detector in the manner of the YOLO family: boxes and 80 classes at three scales."""

    def __init__(self, widths=(16, 32, 64, 128, 256)):
        super().__init__()
        self.stem = unit(3, widths[0], 3, 2, nn.SiLU)
        self.stages = nn.ModuleList(
            nn.Sequential(unit(before, after, 3, 2, nn.SiLU), PartialStage(after, after, pairs))
            for before, after, pairs in zip(widths, widths[1:], (1, 2, 2, 1), strict=False)
        )
        self.pooled = unit(3 * widths[-1], widths[-1], 1, activation=nn.SiLU)
        self.neck = nn.ModuleList(PartialStage(3 * width, width, 1) for width in widths[-2:-4:-1])
        self.heads = nn.ModuleList(
            nn.Sequential(unit(width, 80, activation=nn.SiLU), nn.Conv2d(80, 84, 1))
            for width in widths[:-4:-1]
        )

    def forward(self, x):
        maps = [self.stem(x)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        once = functional.max_pool2d(maps[-1], 5, 1, 2)
        scales = [self.pooled(torch.cat([maps[-1], once, functional.max_pool2d(once, 5, 1, 2)], 1))]
        for stage, lateral in zip(self.neck, maps[-2::-1], strict=False):
            scales.append(
                stage(torch.cat([functional.interpolate(scales[-1], scale_factor=2.0), lateral], 1))
            )
        return torch.cat([head(scale).flatten(2) for head, scale in zip(self.heads, scales, strict=True)], 2)


class Vocoder(nn.Module):
    """Spectra to a waveform, as HiFi-GAN does it: ever fewer channels, under long and dilated kernels."""

    def __init__(self, widths=(128, 64, 32, 16, 8), rates=(8, 8, 2, 2), kernels=(3, 7, 11)):
        super().__init__()
        self.first = nn.Conv1d(80, widths[0], 7, padding=3)
        self.grow = nn.ModuleList(
            nn.ConvTranspose1d(2 * width, width, 2 * rate, rate, rate // 2)
            for width, rate in zip(widths[1:], rates, strict=True)
        )
        self.mix = nn.ModuleList(
            nn.ModuleList(
                nn.Conv1d(width, width, kernel, dilation=dilation, padding=kernel // 2 * dilation)
                for kernel in kernels
                for dilation in (1, 3, 5)
            )
            for width in widths[1:]
        )
        self.last = nn.Conv1d(widths[-1], 1, 7, padding=3)

    def forward(self, x):
        x = self.first(x)
        for grow, mixers in zip(self.grow, self.mix, strict=True):
            x = grow(functional.leaky_relu(x, 0.1))
            for mix in mixers:
                x = x + mix(functional.leaky_relu(x, 0.1))
        return torch.tanh(self.last(functional.leaky_relu(x)))


def from_timm(name):
    import timm

    return timm.create_model(name)


def from_torchvision(name, **options):
    import torchvision

    return torchvision.models.get_model(name, **options)


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = from_torchvision("deeplabv3_mobilenet_v3_large", weights_backbone=None)

    def forward(self, x):
        return self.network(x)["out"]


OWN = {"unet": UNet, "detector": Detector, "vocoder": Vocoder, "deeplab": Segmenter}


def seeded(name: str, shape: list[int]) -> nn.Module:
    """`name` is one of the networks above, "timm/..." or "torchvision/...". Its norms have seen noise."""
    library, _, member = name.partition("/")
    model = {"timm": from_timm, "torchvision": from_torchvision}[library](member) if member else OWN[name]()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
            module.momentum = None  # Keep the plain average of what is seen.
            module.weight.uniform_(0.5, 1)
            module.bias.uniform_(0, 1)
            module.eps = 1e-2  # A few samples of one pixel may hardly vary.
    model.train()(torch.randn(4, *shape[1:]))
    return model
