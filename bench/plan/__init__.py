"""./dev bench plan: the planner's predictions and choices, and Muon's step."""

from ..cases import Cases

_cases = Cases(__name__, "language", "encoder", "convolutional", "muon")
run, report = _cases.run, _cases.report
