"""./dev bench memory: disk levels, small state, activations, and what they let a machine train."""

from ..cases import Cases

_cases = Cases(
    __name__, "disk", "small_state", "state_loss", "activations", "largest", "neighbours"
)
run, report = _cases.run, _cases.report
