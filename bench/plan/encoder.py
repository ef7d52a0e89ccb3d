"""An encoder, whose embedding has a sparse gradient."""

import functools

from . import trials

NAME = "planning MiniLM"

measure = functools.partial(
    trials.measure, trials.Case("MiniLM", 12, (12, 6, 3), (2048, 1536, 1280))
)
describe = trials.describe
