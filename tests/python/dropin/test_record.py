"""The record's format: what it can hold, and that it is never seen torn."""

import collections
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from resuming import Run, assert_identical, new_name

import gradd
from gradd import _record, _tree

# Made by Run(job).train(stop=3), with the scheduler's third call in a slot.
FIXTURE = Path(__file__).with_name("fixtures") / "record-1.bin"

PLAIN = [
    None,
    [True, -(2**70), 0.1, -0.0, math.inf, -math.inf, "é\ud800", 1j],
    {1: "a", (2, None): b"\0\xff", "float": {"tensor": bytearray(b"x")}},
    (collections.Counter([2, 2, 5]), collections.OrderedDict(b=1, a=2), {3}, frozenset("a")),
    (collections.deque([1], 4), collections.defaultdict(list, a=[1])),
    (torch.Size([2, 3]), torch.bfloat16, torch.device("cpu"), math.nan),
    (np.float32(0.1), np.float64(2), np.bool_(True), np.str_("a"), np.array(3), np.zeros((0, 2))),
    np.arange(6, dtype=">i2").reshape(2, 3).T,
]


@pytest.mark.parametrize("value", PLAIN, ids=range(len(PLAIN)))
def test_values_come_back_with_their_types(value):
    assert repr(_tree.decode(_tree.encode(value))) == repr(value)


def test_tensors_come_back():
    grid = torch.arange(12.0).reshape(3, 4)
    tensors = [grid.t(), grid[1:, ::2], grid[1], grid[:0], grid[1, 1], grid.bfloat16(), grid > 3]
    tensors += [torch.ones(()).expand(3), (grid * 1j).conj(), torch.nn.Parameter(grid)]
    assert_identical(_tree.decode(_tree.encode(tensors)), tensors)


def test_anything_else_is_refused_with_its_place():
    loop = []
    loop.append(loop)
    for value, message in [
        ({"a": (1, np.array([None]))}, r"\['a'\]\[1\] is a ndarray"),
        ([torch.eye(2).to_sparse()], r"\[0\] is a Tensor"),
        (collections.namedtuple("Point", "x")(1), "is a Point"),
        (loop, "contains itself"),
    ]:
        with pytest.raises(gradd.InvalidArgumentError, match=message):
            _tree.encode(value)


def test_an_amendment_that_is_cut_short_anywhere_leaves_the_last():
    record = bytearray(_record.pack(_tree.encode({}), b"", _tree.encode({"n": 0}), over=False))
    for number in 1, 2, 3:
        before = bytes(record)
        assert _record.amend(memoryview(record), _tree.encode({"n": number, "x": "x" * number}))
        changed = [i for i in range(len(record)) if record[i] != before[i]]
        for cut in changed[1:]:
            for torn in record[:cut] + before[cut:], before[:cut] + record[cut:]:
                assert _record.unpack(bytes(torn)).epilogue["n"] == number - 1
        assert _record.unpack(bytes(record)).epilogue["n"] == number
    assert not _record.amend(memoryview(record), bytes(1 << 20))


def test_a_newer_or_damaged_record_is_refused():
    data = FIXTURE.read_bytes()
    for spoilt, message in [
        (data[:8] + b"\2" + data[9:], "has format 2"),
        (data[:-1], "is damaged"),
        (data[:20], "is damaged"),
        (data[:60] + b"\0" + data[61:], "is damaged"),
    ]:
        with pytest.raises(gradd.InvalidArgumentError, match=message):
            _record.unpack(spoilt)


def test_format_1_is_resumed(monkeypatch):
    """The job gets the fixture as its third step's record, in place of this version's own."""
    job = new_name()
    run = Run(job).train(stop=2)
    with monkeypatch.context() as patch:
        patch.setattr(_record, "pack", lambda *_, **__: FIXTURE.read_bytes())
        patch.setattr(_record, "amend", lambda *_: True)
        run.train(stop=3)
    expected = run.scheduler.state_dict(), run.model[1].running_var, torch.rand(1)
    del run
    run = Run(job, life=1)
    assert run.scheduler.last_epoch == expected[0]["last_epoch"] == 3
    assert run.optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * 0.8**3)
    torch.testing.assert_close((run.model[1].running_var, torch.rand(1)), expected[1:])
    # The mean follows a bias whose gradient is rounding noise, so it differs between machines.
    buffers = _record.unpack(FIXTURE.read_bytes()).snapshot["objects"][0][-1]
    assert_identical(dict(run.model.named_buffers()), buffers)
    assert run.finish()["progress"]["completed_steps"] == 9
