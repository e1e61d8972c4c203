"""The shapes of real models' parameters."""

import math

Shape = tuple[int, ...]
Shapes = tuple[Shape, ...]


def elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def shrunk(shapes: Shapes, factor: int) -> Shapes:
    return tuple((-(-first // factor), *rest) for first, *rest in shapes)


def _gpt2_block(width: int) -> Shapes:
    def linear(inputs: int, outputs: int) -> Shapes:
        return (inputs * width, outputs * width), (outputs * width,)

    norm = ((width,), (width,))
    return *norm, *linear(1, 3), *linear(1, 1), *norm, *linear(1, 4), *linear(4, 1)


def _gpt2(width: int, depth: int) -> Shapes:
    return (50257, width), (1024, width), *_gpt2_block(width) * depth, (width,), (width,)


def _convolution(inputs: int, outputs: int, size: int) -> list[Shape]:
    return [(outputs, inputs, size, size), (outputs,), (outputs,)]  # with its batch norm


def _resnet18() -> Shapes:
    shapes, channels = _convolution(3, 64, 7), 64
    for width in (64, 128, 256, 512):
        shapes += _convolution(channels, width, 3) + _convolution(width, width, 3) * 3
        shapes += _convolution(channels, width, 1) * (width != channels)
        channels = width
    return *shapes, (1000, channels), (1000,)


def _t5_small() -> Shapes:
    attention, feed_forward = (*((512, 512),) * 4, (512,)), ((2048, 512), (512, 2048), (512,))
    return (32128, 512), *attention * 18, *feed_forward * 12, *((32, 8), (512,)) * 2


def _resnet50() -> Shapes:
    shapes, channels = _convolution(3, 64, 7), 64
    for width, depth in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(depth):
            shapes += (
                _convolution(channels, width, 1) + _convolution(width, width, 3) + _convolution(width, 4 * width, 1)
            )
            if block == 0:
                shapes += _convolution(channels, 4 * width, 1)
            channels = 4 * width
    return *shapes, (1000, channels), (1000,)


def _policy_head(outputs: int) -> Shapes:
    return (64, 17), (64,), (64, 64), (64,), (outputs, 64), (outputs,)


DISTILGPT2 = _gpt2(768, 6)
GPT2_SMALL = _gpt2(768, 12)
GPT2_MEDIUM = _gpt2(1024, 24)
GPT2_BLOCK = _gpt2_block(768)
GPT2_BLOCKS = GPT2_BLOCK * 2
T5_SMALL = _t5_small()
RESNET18 = _resnet18()
RESNET50 = _resnet50()
MLP: Shapes = ((512, 784), (512,), (512, 512), (512,), (10, 512), (10,))
PINN: Shapes = ((50, 2), (50,), *((50, 50), (50,)) * 3, (1, 50), (1,))
POLICY: Shapes = ((6,), *_policy_head(6), *_policy_head(1))  # PPO's actor and critic, and the actions' deviations
LORA: Shapes = ((8, 4096), (4096, 8)) * 2 * 32  # rank 8, on the queries and values of a 7B model's 32 layers
CARTPOLE: Shapes = (*((64, 4), (64,), (64, 64), (64,)) * 2, (2, 64), (2,), (1, 64), (1,))
