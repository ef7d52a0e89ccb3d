"""./dev bench sparse: the codecs, and steps on sparse gradients."""

from ..cases import Cases

_cases = Cases(__name__, "codecs", "embedding", "manager")
run, report = _cases.run, _cases.report
