"""A convolutional network, whose activations are larger than its state."""

import functools

from . import trials

NAME = "planning ResNet-18"

measure = functools.partial(
    trials.measure, trials.Case("ResNet-18", 24, (24, 12, 4), (1664, 1280, 1024))
)
describe = trials.describe
