"""What every codec promises, on seeded tensors, against wire_format.py and plain torch."""

import math
import pickle
import random

import numpy as np
import pytest
import torch
from wire_format import CHUNK, HEADER, index_sizes, parse

import gradd

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SHAPES = [(), (0,), (3, 0), (1,), (5, 13), (4096,), (4097,), (67, 129), (2, 3, 5, 7, 41), (3, 4100)]
LOSSY = {
    "threshold": {"codec": "threshold", "threshold": 1.5},
    "threshold that keeps most": {"codec": "threshold", "threshold": 0.01},
    "threshold in int8": {"codec": "threshold", "threshold": 0.5, "values": "int8"},
    "threshold unpacked": {"codec": "threshold", "threshold": 1.0, "packed": False},
    "runs": {"codec": "block", "threshold": 7.0, "block_size": 50},
    "topk": {"codec": "topk", "k": 41},
    "topk in fp32": {"codec": "topk", "k": 3000, "values": "fp32"},
    "topk in fp16": {"codec": "topk", "k": 500, "values": "fp16"},
    "topk in 2 bits": {"codec": "topk", "k": 128, "values": "2bit"},
    "most in 2 bits": {"codec": "topk", "k": 4000, "values": "2bit"},
    "bf16": {"codec": "bf16"},
    "int8": {"codec": "int8"},
}


def bits(tensor):
    return tensor.reshape(-1).view(torch.uint8)


def mask_of(payload):
    return torch.from_numpy(parse(bytes(payload)).mask).reshape(payload.shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", LOSSY)
def test_what_is_sent_plus_the_residual_is_what_came_in(name, dtype):
    for shape in SHAPES:
        gradient, old = torch.randn(shape).to(dtype), torch.randn(shape) / 4
        new, in_place = torch.full(shape, math.nan), old.clone()
        payload = gradd.encode(gradient, **LOSSY[name], residual=old, new_residual=new)
        assert bytes(gradd.encode(gradient, **LOSSY[name], residual=in_place)) == bytes(payload)
        assert torch.equal(in_place, new)

        parsed = parse(bytes(payload))
        sent = torch.from_numpy(parsed.sent).reshape(shape)
        came_in = gradient.float() + old
        assert torch.equal(new, came_in - sent)
        assert payload.values == "2bit" or torch.equal(
            sent.double() + new.double(), came_in.double()
        )

        assert payload.nbytes <= gradient.nbytes + HEADER.size
        assert (payload.kind == "dense", payload.kept) == (parsed.dense, parsed.mask.sum())
        assert torch.equal(payload.to_dense(), sent.to(dtype))
        assert torch.equal(gradd.decode(bytes(payload)).float(), sent.reshape(-1))
        assert torch.equal(payload.add_to(old.clone()), old + sent)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("share", [0, 0.01, 0.4, 0.99, 1])
def test_lossless_gives_back_the_very_bits(dtype, share):
    for shape in [*SHAPES, (1 << 16,)]:
        count = math.prod(shape)
        noise = torch.randint(256, (count * 4 + 4,), dtype=torch.uint8).view(dtype)[:count]
        if count == 1 << 16:  # every 16-bit pattern: each NaN, infinity, subnormal and -0
            wide = dtype == torch.float32
            noise = (torch.arange(count) << 16 * wide).to(torch.int32 if wide else torch.int16)
        whole = noise.view(torch.int32 if dtype == torch.float32 else torch.int16)
        tensor = (whole * (torch.rand(count) < share)).view(dtype).reshape(shape)
        payload = gradd.encode(tensor)
        assert torch.equal(bits(payload.to_dense()), bits(tensor))
        assert payload.nbytes <= tensor.nbytes + HEADER.size
        if payload.kind == "sparse":
            assert torch.equal(mask_of(payload), tensor.view(whole.dtype) != 0)
        if count > CHUNK and share != 0.99:
            assert payload.kind == ("dense" if share == 1 else "sparse")


@pytest.mark.parametrize("dtype", DTYPES)
def test_lossless_keeps_subnormals_beside_a_nan_on_a_thread_that_flushes_them(dtype):
    tensor = torch.tensor([1, 1, 0x7FC1, 0x7FC1] * 100, dtype=torch.int16).view(dtype)
    torch.set_flush_denormal(True)
    try:
        back = gradd.encode(tensor).to_dense()
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(bits(back), bits(tensor))


def test_a_threshold_keeps_only_what_exceeds_it():
    tensor = torch.randint(-40, 41, (9000,)) / 4
    assert torch.equal(mask_of(gradd.encode(tensor, "threshold", threshold=7)), tensor.abs() > 7)


@pytest.mark.parametrize("k", [1, 41, 700])
def test_top_k_keeps_exactly_k_of_each_chunk_and_the_first_of_equals(k):
    ties = torch.randint(-9, 10, (2 * CHUNK,)).float()
    tensor = torch.cat([torch.randn(CHUNK), torch.zeros(CHUNK), ties, torch.randn(1000)])
    payload = gradd.encode(tensor, "topk", k=k)
    for chunk, mask in zip(tensor.split(CHUNK), mask_of(payload).split(CHUNK), strict=True):
        order = chunk.abs().sort(descending=True, stable=True).indices
        wanted = order[: math.ceil(k * len(chunk) / CHUNK)]
        assert mask.nonzero().flatten().tolist() == sorted(wanted.tolist())


@pytest.mark.parametrize("shape", [(10, 10), (37, 301), (3, 5, 11, 130), (2000, 3), (2, 9000)])
@pytest.mark.parametrize("size", [1, 4, 7, 64])
def test_tiles_decode_to_their_places_up_to_ragged_edges(shape, size):
    tensor = torch.randint(-3, 4, shape).float()
    matrix = tensor.view(-1, shape[-1])
    threshold = float(matrix[:size, :size].norm().floor()) + 0.25
    squares = torch.nn.functional.avg_pool2d(matrix[None] ** 2, size, size, 0, True, True, 1)[0]
    kept = (squares > threshold**2).repeat_interleave(size, 0).repeat_interleave(size, 1)
    wanted = matrix * kept[: matrix.shape[0], : matrix.shape[1]]
    payload = gradd.encode(tensor, "block", threshold=threshold, block_size=size, tiles=True)
    assert torch.equal(
        payload.to_dense(), tensor if payload.kind == "dense" else wanted.view(shape)
    )
    assert payload.kind == "sparse" or kept.float().mean() > 0.9


def test_each_index_takes_the_first_of_its_smallest_forms():
    chooser, seen = random.Random(1), set()
    for _ in range(300):
        length = chooser.choice([CHUNK, chooser.randint(1, CHUNK)])
        run, share = chooser.choice([1, 1, 3, 20, 500]), chooser.choice([0.001, 0.03, 0.2, 0.3, 1])
        mask = (torch.rand(length) < share).repeat_interleave(run)[:length]
        parsed = parse(bytes(gradd.encode(torch.cat([torch.zeros(CHUNK), mask.float()]))))
        sizes = index_sizes(mask.numpy())
        assert parsed.forms == ["list", min(sizes, key=sizes.get)]
        assert np.array_equal(parsed.mask[CHUNK:], mask.numpy())
        seen.add(parsed.forms[1])
    assert len(seen) == 5


def test_unpacked_indices_are_plain_lists():
    tensor = (torch.arange(3 * CHUNK) < CHUNK).float()
    assert parse(bytes(gradd.encode(tensor, packed=False))).forms == ["list"] * 3


def test_a_lossy_codec_sends_everything_when_that_is_no_larger():
    tensor, residual = torch.rand(3 * CHUNK) + 1, torch.zeros(3 * CHUNK)
    tensor[5] = 0.001
    payload = gradd.encode(tensor, "threshold", threshold=0.01, residual=residual)
    assert (payload.kind, payload.nbytes) == ("dense", tensor.nbytes + HEADER.size)
    assert torch.equal(payload.to_dense(), tensor)
    assert not residual.any()


def test_bf16_rounds_as_torch_does():
    tensor = torch.cat([torch.randn(5000), torch.randint(1 << 9, (5000,)) / 256.0 + 1])
    assert torch.equal(gradd.encode(tensor, "bf16").to_dense(), tensor.bfloat16().float())


def test_int8_is_within_half_a_step_of_each_block_and_3_8_times_smaller():
    tensor = torch.randn(600, 64) * torch.logspace(-30, 30, 600)[:, None]
    payload = gradd.encode(tensor, "int8")
    step = tensor.abs().amax(1, keepdim=True) / 127 * (1 + 2**-7)
    assert ((payload.to_dense() - tensor).abs() <= step / 2).all()
    assert tensor.nbytes / payload.nbytes > 3.8


@pytest.mark.parametrize("power", [1, 3])
def test_two_bits_have_nearly_the_least_error_of_any_two_magnitudes(power):
    for _ in range(20):
        tensor = torch.randn(CHUNK) ** power
        payload = gradd.encode(tensor, "topk", k=64, values="2bit")
        error = ((payload.to_dense() - tensor)[mask_of(payload)] ** 2).sum()
        kept = tensor.abs().topk(64).values.double()
        sides = (kept.split([cut, 64 - cut]) for cut in range(1, 64))
        least = min(sum(((side - side.mean()) ** 2).sum() for side in two) for two in sides)
        assert error <= 1.05 * least
        assert payload.nbytes == HEADER.size + 2 + 64 + 4 + 16


@pytest.mark.parametrize("values", ["bf16", "fp16", "int8", "2bit"])
@pytest.mark.parametrize("extreme", [torch.finfo(torch.float32).max, 1e-45, 70000.0])
def test_what_is_finite_stays_finite(values, extreme):
    tensor, residual = torch.zeros(CHUNK), torch.zeros(CHUNK)
    tensor[:4] = torch.tensor([extreme, -extreme, extreme / 3, 0])
    sent = gradd.encode(tensor, "topk", k=8, values=values, residual=residual).to_dense()
    assert sent.isfinite().all()
    assert torch.equal(residual, tensor - sent)


@pytest.mark.parametrize("name", ["lossless", "tiles", *LOSSY])
def test_threads_change_no_bit(name):
    tiles = {"codec": "block", "threshold": 5.0, "block_size": 5, "tiles": True}
    options = {"lossless": {}, "tiles": tiles, **LOSSY}[name]
    tensor, results = torch.randn(1601, 1001), []
    tensor[:300] = 0
    for threads in (1, 3):
        residual = None if name == "lossless" else torch.zeros_like(tensor)
        total = torch.ones_like(tensor)
        torch.set_num_threads(threads)
        payload = gradd.encode(tensor, **options, residual=residual)
        results.append([payload.data, payload.to_dense(), payload.add_to(total), residual])
        torch.set_num_threads(1)
    assert all(a is b or torch.equal(a, b) for a, b in zip(*results, strict=True))


def test_threads_that_outnumber_the_processors_place_every_batch():
    tensor = torch.randn(1 << 19).repeat(16)
    wanted = gradd.encode(tensor, "threshold", threshold=0.5)
    torch.set_num_threads(16)
    payload = gradd.encode(tensor, "threshold", threshold=0.5)
    torch.set_num_threads(1)
    assert torch.equal(payload.data, wanted.data)


def test_a_payload_may_lie_at_any_address_and_a_tensor_have_any_strides():
    tensor, room = torch.randn(100, 128).t(), torch.empty(60000, dtype=torch.uint8)
    for options in [{}, *LOSSY.values()]:
        wanted = gradd.encode(tensor.contiguous(), **options)
        payload = gradd.encode(tensor, **options, out=room[1:])
        assert payload.data.data_ptr() == room.data_ptr() + 1
        assert bytes(payload) == bytes(wanted)
        assert torch.equal(payload.to_dense(), wanted.to_dense())


def test_a_pickled_payload_leaves_the_rest_of_its_room_behind():
    room = torch.zeros(1 << 16, dtype=torch.uint8)
    payload = gradd.encode(torch.randn(3, CHUNK).half(), "topk", k=5, out=room)
    back = pickle.loads(pickle.dumps(payload))
    assert back.data.untyped_storage().nbytes() == payload.nbytes
    assert torch.equal(back.to_dense(), payload.to_dense())
