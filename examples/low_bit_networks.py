"""AlexNet, VGG-16 and ResNet-18 with 1-bit weights, 2-bit activations and an 8-bit first layer.

The weights are random, so this shows speed and exactness, and nothing about accuracy.
Without a GPU, run it with TRITON_INTERPRET=1 and `--batch 1 --size 64 --narrow 16`.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import tritongemm as tg

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CLASSES = 1000
FIXED_POINT = 2**20  # with scales and biases in these steps, float32 rounds nothing that matters

Conv = Callable[..., Any]  # (x, channels, filter size, **options); no size is fully connected


def alexnet(conv: Conv, x: Any) -> Any:
    x = conv(x, 96, 11, stride=4, padding=2, pool="max", pool_size=3)
    x = conv(x, 256, 5, padding=2, pool="max", pool_size=3)
    x = conv(conv(x, 384, 3, padding=1), 384, 3, padding=1)
    x = conv(x, 256, 3, padding=1, pool="max", pool_size=3)
    return conv(conv(conv(x, 4096), 4096), CLASSES, last=True)


def vgg16(conv: Conv, x: Any) -> Any:
    for channels, layers in [(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)]:
        for _ in range(layers - 1):
            x = conv(x, channels, 3, padding=1)
        x = conv(x, channels, 3, padding=1, pool="max")
    return conv(conv(conv(x, 4096), 4096), CLASSES, last=True)


def resnet18(conv: Conv, x: Any) -> Any:
    x = conv(x, 64, 7, stride=2, padding=3, pool="max", pool_size=3, pool_padding=1)
    for block, channels in enumerate([64, 64, 128, 128, 256, 256, 512, 512]):
        stride = 2 if block in (2, 4, 6) else 1
        shortcut = conv(x, channels, 1, stride=2) if stride == 2 else x
        x = conv(x, channels, 3, stride=stride, padding=1)
        pool = {"pool": "avg", "pool_size": x.shape[1]} if block == 7 else {}
        x = conv(x, channels, 3, padding=1, residual=shortcut, **pool)
    return conv(x, CLASSES, last=True)


ARCHITECTURES = {each.__name__: each for each in (alexnet, vgg16, resnet18)}


def fold(norm: torch.nn.BatchNorm2d) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale and the bias that do what a batch norm does in inference."""
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    scale = (scale * FIXED_POINT).round() / FIXED_POINT
    bias = ((norm.bias - scale * norm.running_mean) * FIXED_POINT).round() / FIXED_POINT
    return scale.float(), bias.float()


def channels_first(function: Callable[..., Any], x: torch.Tensor, *more: Any) -> torch.Tensor:
    return function(x.permute(0, 3, 1, 2), *more).permute(0, 2, 3, 1)


class Layer:
    """Convolution, batch norm, any residual, ReLU and any pool. It runs in three ways."""

    def __init__(
        self, x: torch.Tensor, channels: int, size: int = 0, stride: int = 1, padding: int = 0,
        pool: str | None = None, pool_size: int = 2, pool_padding: int = 0, last: bool = False,
    ) -> None:  # fmt: skip
        """`x` is a sample of its input, which gives the batch norm its statistics."""
        self.geometry, self.last, self.connected = (stride, padding), last, not size
        self.pool, self.pool_geometry = pool, (pool_size, 2, pool_padding)
        shape = (channels, size or x.shape[1], size or x.shape[2], x.shape[3])
        weight = torch.randint(-128, 128, shape, dtype=torch.int8, device=DEVICE)
        self.weight = weight if x.dtype == torch.uint8 else tg.pack(weight >= 0, tg.int1)
        self.values = weight if x.dtype == torch.uint8 else self.weight.unpack()

        self.norm = torch.nn.BatchNorm2d(channels, momentum=1, device=DEVICE, dtype=torch.float64)
        self.norm.weight.uniform_(0.8, 1.2)
        self.norm.bias.uniform_(0, 1)
        channels_first(self.norm, self.product(x))
        self.norm.running_var.clamp_(min=1)
        self.scale, self.bias = fold(self.norm.eval())
        self.half_weight = (self.values * self.scale[:, None, None, None]).half()
        self.half_bias = self.bias.half()

    def packed(self, x: Any, residual: Any) -> Any:
        """One call, whose result the next layer takes as it is."""
        (stride, padding), (pool_size, _, pool_padding) = self.geometry, self.pool_geometry
        return tg.conv2d(
            x, self.weight, stride=stride, padding=padding, scale=self.scale, bias=self.bias,
            residual=residual, activation=None if self.last else "relu",
            pool=self.pool, pool_size=pool_size, pool_padding=pool_padding,
            out_dtype=torch.float32 if self.last else tg.uint2,
        )  # fmt: skip

    def plain(self, x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        """The same quantized layer, in float64 torch."""
        y = self.product(x) * self.scale + self.bias
        return y if self.last else self.activate(y, residual).round().clamp(max=3)

    def half(self, x: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        """The layer that it replaces, with its batch norm folded too."""
        if self.connected:
            y = F.linear(x.flatten(1), self.half_weight.flatten(1), self.half_bias)[:, None, None]
        else:
            weight = self.half_weight.permute(0, 3, 1, 2)
            y = channels_first(F.conv2d, x, weight, self.half_bias, *self.geometry)
        return y if self.last else self.activate(y, residual)

    def product(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.values.double().permute(0, 3, 1, 2)
        return channels_first(F.conv2d, x.double(), weight, None, *self.geometry).round()

    def activate(self, y: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
        y = (y if residual is None else y.add_(residual)).relu_()
        pool = F.max_pool2d if self.pool == "max" else F.avg_pool2d
        return channels_first(pool, y, *self.pool_geometry) if self.pool else y


class Network:
    def __init__(self, name: str, sample: torch.Tensor, narrow: int = 1) -> None:
        self.architecture, self.layers = ARCHITECTURES[name], []

        def add(x: Any, channels: int, size: int = 0, residual: Any = None, **options: Any) -> Any:
            self.layers.append(Layer(x, -(-channels // narrow), size, **options))
            return self.layers[-1].plain(x, residual)

        self.architecture(add, sample)

    def run(self, way: Callable[..., Any], images: torch.Tensor) -> torch.Tensor:
        """The logits of `[N, H, W, 3]` images, with each layer run in this way."""
        layers = iter(self.layers)

        def conv(x: Any, *_: int, residual: Any = None, **__: Any) -> Any:
            return way(next(layers), x, residual)

        return self.architecture(conv, images).flatten(1)


def capture(network: Network, way: Callable[..., Any], images: torch.Tensor) -> tuple[Any, Any]:
    """One graph of the whole network, and the tensor that each replay leaves the logits in."""
    network.run(way, images)  # compiles and tunes
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = network.run(way, images)
    return graph, logits


def milliseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the GPU busy while the timed replay is queued
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def race(network: Network, images: torch.Tensor) -> tuple[torch.Tensor, str]:
    halves = images.half()
    ours, logits = capture(network, Layer.packed, images)
    theirs, _ = capture(network, Layer.half, halves)
    turns = [(milliseconds(ours), milliseconds(theirs)) for _ in range(8)]
    packed, half = map(statistics.median, zip(*turns, strict=True))
    return logits, f"{packed:.3f} ms, float16 torch {half:.3f} ms, ratio {half / packed:.2f}"


def random_images(count: int, size: int) -> torch.Tensor:
    return torch.randint(256, (count, size, size, 3), dtype=torch.uint8, device=DEVICE)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--networks", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    add("--batch", nargs="+", type=int, default=[8, 256])
    add("--size", type=int, default=224, help="of an image's side; AlexNet needs 63")
    add("--narrow", type=int, default=1, help="divides every layer's channels")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    print("The weights are random: this measures speed, not accuracy.")
    for name in arguments.networks:
        network = Network(name, random_images(8, arguments.size), arguments.narrow)
        for batch in arguments.batch:
            images = random_images(batch, arguments.size)
            if DEVICE == "cuda":
                with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                    logits, speed = race(network, images)
            else:
                logits, speed = network.run(Layer.packed, images), "not timed without a GPU"
            some = torch.linspace(0, batch - 1, min(batch, 8)).long()
            error = (logits[some] - network.run(Layer.plain, images[some])).abs().max()
            print(f"{name}, batch {batch}: {speed}; logits differ from plain torch by {error:g}")


if __name__ == "__main__":
    main()
