"""Bad payloads, gradients and arguments get a clear error, and change nothing."""

import math
import struct

import pytest
import torch
from wire_format import CHUNK, header, tag

import gradd

TWO = struct.pack("<2f", 1, 2)
COUNT = CHUNK + 10


def after_a_good_chunk(record):
    """The second chunk has 10 elements. The first must not be decoded either."""
    return header(COUNT, tag("list", 2) + struct.pack("<2H", 0, 9) + TWO + record)


def listed(*positions):
    return tag("list", 2) + struct.pack("<2H", *positions) + TWO


def runs(*pairs):
    fields = b"".join((start | (length - 1) << 12).to_bytes(3, "little") for start, length in pairs)
    return tag("runs", 2) + struct.pack("<H", len(pairs)) + fields + TWO


GOOD = after_a_good_chunk(listed(3, 9))
DAMAGED = [
    (b"", "truncated"),
    (GOOD[:20], "truncated"),
    (GOOD[:-1], "truncated"),
    (after_a_good_chunk(listed(3, 9)[:-1]), "truncated"),
    (after_a_good_chunk(b""), "truncated"),
    (header(1 << 39, bytes(10)), "truncated"),
    (header(COUNT, bytes(4 * COUNT - 1), flags=1), "truncated"),
    (GOOD + b"\0", "bytes after its end"),
    (after_a_good_chunk(listed(3, 9) + b"\0"), "bytes after its end"),
    (b"PK" + GOOD[2:], "not a gradd payload"),
    (header(COUNT, GOOD[24:], version=2), "version"),
    (header(COUNT, GOOD[24:], flags=4), "unknown flags"),
    (header(1 << 63, b""), "more than 2\\^40"),
    (header(COUNT + 1, GOOD[24:]), "4107 elements, but its tensor has 4106"),
    (after_a_good_chunk(struct.pack("<H", 7 << 13)), "unknown form"),
    (after_a_good_chunk(listed(3, 10)), "out of range"),
    (after_a_good_chunk(listed(3, 3)), "repeat or are out of order"),
    (after_a_good_chunk(tag("list", 11) + bytes(66)), "count that disagrees"),
    (after_a_good_chunk(tag("all", 2) + TWO), "count that disagrees"),
    (after_a_good_chunk(tag("bitmap", 2) + bytes([0b111, 0]) + TWO), "count that disagrees"),
    (after_a_good_chunk(tag("bitmap", 2) + bytes([1, 0b100]) + TWO), "out of range"),
    (after_a_good_chunk(runs((9, 2))), "out of range"),
    (after_a_good_chunk(runs((1, 3))), "count that disagrees"),
    (after_a_good_chunk(runs((5, 1), (2, 1))), "out of order"),
    (after_a_good_chunk(tag("packed", 2) + bytes([0b1000, 0b1001]) + TWO), "out of range"),
    (after_a_good_chunk(tag("packed", 2) + bytes([0b0001, 0b0011]) + TWO), "out of order"),
    (after_a_good_chunk(tag("packed", 2) + bytes([0, 0b0001]) + TWO), "count that disagrees"),
]


def test_the_undamaged_payload_is_read():
    assert gradd.decode(GOOD).nonzero().flatten().tolist() == [0, 9, CHUNK + 3, CHUNK + 9]


@pytest.mark.parametrize(("data", "message"), DAMAGED, ids=range(len(DAMAGED)))
def test_a_damaged_payload_is_named_and_leaves_the_output_alone(data, message):
    out = torch.ones(COUNT)
    for add in (False, True):
        with pytest.raises(gradd.InvalidArgumentError, match=message):
            gradd.decode(data, out=out, add=add)
    assert (out == 1).all()
    with pytest.raises(gradd.InvalidArgumentError):
        gradd.Payload(data, (COUNT,))


CODECS = [
    {"codec": "threshold", "threshold": 2.0},
    {"codec": "threshold", "threshold": 0.0},
    {"codec": "block", "threshold": 1e6, "block_size": 100},
    {"codec": "topk", "k": 1},
    {"codec": "topk", "k": 64, "values": "2bit"},
    {"codec": "bf16"},
    {"codec": "int8"},
]


@pytest.mark.parametrize("options", CODECS, ids=lambda options: options["codec"])
def test_a_nan_or_an_infinity_is_refused_and_the_residual_stays(options):
    gradient, residual = torch.randn((1 << 20) + 70), torch.randn((1 << 20) + 70)
    before = residual.clone()
    feedbacks = [{}, {"residual": residual}, {"residual": residual, "new_residual": before.clone()}]
    for where, value in [(0, math.nan), (700_000, -math.inf), (-1, math.inf)]:
        spoiled = gradient.clone()
        spoiled[where] = value
        torch.set_num_threads(2)
        for feedback in feedbacks:
            with pytest.raises(gradd.InvalidArgumentError, match="NaN or an infinity"):
                gradd.encode(spoiled, **options, **feedback)
        torch.set_num_threads(1)
    assert torch.equal(residual, before)


@pytest.mark.parametrize("options", CODECS, ids=lambda options: options["codec"])
def test_a_sum_that_overflows_is_refused_and_the_residual_stays(options):
    gradient, residual = torch.randn(3 * CHUNK), torch.randn(3 * CHUNK)
    gradient[-5], residual[-5] = 2.0**103, torch.finfo(torch.float32).max
    before = residual.clone()
    with pytest.raises(gradd.InvalidArgumentError, match="plus its residual"):
        gradd.encode(gradient, **options, residual=residual)
    assert torch.equal(residual, before)
    residual[-5] = math.nan
    with pytest.raises(gradd.InvalidArgumentError, match="plus its residual"):
        gradd.encode(torch.zeros_like(gradient), **options, residual=residual)


def freed():
    tensor = torch.zeros(4, 6)
    tensor.untyped_storage().resize_(0)
    return tensor


X = torch.ones(4, 6)
SHARED = torch.zeros(30)
BAD_CALLS = [
    (lambda: gradd.encode(X, "zip"), "one of lossless, threshold, block, topk, bf16, int8"),
    (lambda: gradd.encode(X.double()), "not torch.float64"),
    (lambda: gradd.encode(X.to_sparse()), "plain dense tensor"),
    (lambda: gradd.encode(X.to("meta")), "plain dense tensor"),
    (lambda: gradd.encode([1.0]), "must be a tensor"),
    (lambda: gradd.encode(X, residual=X.clone()), "lossless codec takes no residual"),
    (lambda: gradd.encode(X, values="int8"), "only fp32"),
    (lambda: gradd.encode(X, "threshold", values="2bit"), "only fp32, bf16, fp16, int8"),
    (lambda: gradd.encode(X, "threshold", k=3), "takes no k"),
    (lambda: gradd.encode(X, "threshold", threshold=-1), "not negative"),
    (lambda: gradd.encode(X, "threshold", threshold=math.nan), "finite"),
    (lambda: gradd.encode(X, "topk"), "k is how many"),
    (lambda: gradd.encode(X, "topk", k=4097), "k is how many"),
    (lambda: gradd.encode(X, "topk", k=0.01), "positive integer"),
    (lambda: gradd.encode(X, "block", block_size=-2), "positive integer"),
    (lambda: gradd.encode(X, "block"), "block_size must be"),
    (lambda: gradd.encode(X[0], "block", block_size=2, tiles=True), "two dimensions"),
    (lambda: gradd.encode(X, "int8", residual=torch.zeros(24)), "shape \\(4, 6\\)"),
    (lambda: gradd.encode(X, "int8", residual=X.half()), "must be torch.float32"),
    (lambda: gradd.encode(X, "int8", residual=torch.zeros(6, 4).t()), "contiguous"),
    (lambda: gradd.encode(X, "int8", residual=freed()), "residual has no memory"),
    (lambda: gradd.encode(X, "int8", residual=X), "must not overlap"),
    (lambda: gradd.encode(X[0], "int8", residual=SHARED[:6], new_residual=SHARED[3:9]), "overlap"),
    (lambda: gradd.encode(X, out=torch.empty(100, dtype=torch.uint8)), "room for 120 bytes"),
    (lambda: gradd.Payload(gradd.encode(X).data, (5, 5)), "24 elements"),
    (lambda: gradd.Payload(gradd.encode(X).data, (-4, -6)), "24 elements"),
    (lambda: gradd.Payload("text"), "bytes, or a uint8 tensor"),
    (lambda: gradd.decode(gradd.encode(X), add=True), "needs `out`"),
    (lambda: gradd.encode(X).add_to(X.half()), "only to float32"),
    (lambda: gradd.encode(X).add_to(torch.zeros(6, 4)), "shape \\(4, 6\\)"),
    (lambda: gradd.encode(X).to_dense(torch.int32), "not torch.int32"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=range(len(BAD_CALLS)))
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(gradd.InvalidArgumentError, match=message):
        call()
    assert (X == 1).all()
    assert not SHARED.any()


def test_autograd_notices_a_saved_tensor_that_was_added_to():
    weight, total = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * total).sum()
    gradd.encode(weight).add_to(total)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
