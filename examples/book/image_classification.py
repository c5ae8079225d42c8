"""Image classification: a torch convolutional network with Momentum, L2 and a step schedule.

It tells brick, grass and gravel apart in patches of 16 x 16 pixels. As in the book, the rate falls
to a tenth halfway through.

Data: three photographs under CC0, as shipped in scikit-image. The bottom quarter of each is held
out.
"""

import math

import numpy as np
import skimage.data
import torch
from chapter import Array, Build, Data, Model, Run, fit, main, steps_in_a_pass
from numpy.lib.stride_tricks import sliding_window_view
from torch import nn
from under_torch import as_model

import symopt as so
import symopt.torch

SIDE = 16
BATCH = 128
# The book sums the loss over a batch, so it writes these as 0.1 / 128 and 0.0002 * 128.
RATE, DECAY, MOMENTUM, FACTOR = 0.1, 2e-4, 0.9, 0.1


def patches(photos: Array) -> tuple[Array, Array]:
    """Each patch loses its brightness and contrast, which would give its photograph away."""
    cut = sliding_window_view(photos, (SIDE, SIDE), (1, 2))[:, :: SIDE // 2, :: SIDE // 2]
    x = np.float32(cut.reshape(-1, 1, SIDE, SIDE))
    x = (x - x.mean((2, 3), keepdims=True)) / x.std((2, 3), keepdims=True)
    return x, np.arange(len(photos)).repeat(len(x) // len(photos))


def load() -> Data:
    photos = np.stack([skimage.data.brick(), skimage.data.grass(), skimage.data.gravel()])
    return Data(*patches(photos[:, :384]), *patches(photos[:, 384:]))


def network() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.SiLU(), nn.AvgPool2d(2)]

    torch.manual_seed(0)
    features = [*block(1, 8), *block(8, 16), *block(16, 32)]
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3))


def halfway(data: Data, passes: int) -> int:
    return math.ceil(passes * steps_in_a_pass(data, BATCH) / 2)


def with_symopt(data: Data, passes: int) -> Model:
    net = network()
    rate = so.StepDecay(RATE, steps=halfway(data, passes), factor=FACTOR)
    rule = so.chain(so.L2(DECAY), so.Momentum(rate, momentum=MOMENTUM, lr_in_velocity=True))
    opt = symopt.torch.Optimizer(net.parameters(), rule)
    return as_model(dict(net.named_parameters()), net, nn.functional.cross_entropy, opt)


def with_torch(data: Data, passes: int) -> Model:
    net = network()
    opt = torch.optim.SGD(net.parameters(), RATE, momentum=MOMENTUM, weight_decay=DECAY)
    schedule = torch.optim.lr_scheduler.StepLR(opt, halfway(data, passes), FACTOR)
    model = as_model(dict(net.named_parameters()), net, nn.functional.cross_entropy, opt)

    def step(x: Array, y: Array) -> float:
        loss = model.step(x, y)
        schedule.step()
        # The book's velocity holds the old rate, where torch's would take the new one at once.
        if schedule.last_epoch % schedule.step_size == 0:
            for state in opt.state.values():
                state["momentum_buffer"] /= FACTOR
        return loss

    return model._replace(step=step)


def train(build: Build, data: Data, passes: int) -> Run:
    return fit(build(data, passes), data, passes, BATCH)


if __name__ == "__main__":
    main(__doc__, load, train, with_symopt, with_torch, passes=12)
