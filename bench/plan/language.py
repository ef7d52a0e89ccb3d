"""A language model, whose state is larger than its activations."""

import functools

from . import trials

NAME = "planning distilgpt2"

measure = functools.partial(
    trials.measure, trials.Case("distilgpt2", 4, (4, 2), (3584, 2560, 2176))
)
describe = trials.describe
