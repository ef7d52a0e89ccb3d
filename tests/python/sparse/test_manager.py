"""gradd.SparseUpdateManager against a reference in plain torch."""

import gc
import json
import math
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gradd
from sifting import HEADER, Reference, noise


def random_shape(rng):
    most = [1, 20_000, 150, 30, 9][dimensions := rng.randrange(5)]
    return tuple(rng.randint(1, most) for _ in range(dimensions))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(4))
def test_what_was_sent_plus_the_residual_is_what_came_in(manager, dtype, seed):
    rng = random.Random(seed)
    own = manager(
        sparsity_threshold=rng.choice([0.3, 1, 3]),
        block_size=rng.choice([1, 3, 32]),
        use_compression=seed != 1,
        adaptive_threshold=seed == 2,
    )
    for case, shape in enumerate([(0,), (3, 0), (4097,), *(random_shape(rng) for _ in range(8))]):
        residual = torch.zeros(shape)
        for step in range(4):
            gradient = noise(shape, 100 * case + step, rng.choice([0.1, 1])).to(dtype)
            process = rng.choice([own.process_gradient, own.process_gradient_block_sparse])
            result = process(f"p{case}", gradient)
            came_in, residual = gradient.float() + residual, own.residual(f"p{case}")
            assert (result.shape, result.dtype) == (shape, dtype)
            assert torch.equal(result.to_dense().float() + residual, came_in)
            assert result.nbytes == len(bytes(result)) <= gradient.nbytes + HEADER
            assert (result.kind == "dense") == (result.nbytes == gradient.nbytes + HEADER)
            norm = own.get_compression_statistics()[f"p{case}"]["residual_norm"]
            assert norm == pytest.approx(residual.double().norm().item(), rel=1e-5)


@pytest.mark.parametrize("settings", [{"sparsity_threshold": 1.0}, {"adaptive_threshold": True}])
def test_it_keeps_what_passes_the_threshold(manager, settings):
    own = manager(min_sparsity_ratio=0.05, **settings)
    reference = Reference(min_sparsity_ratio=0.05, **settings)
    for step in range(6):
        gradient = noise((90, 100), step) + 0.2
        result = own.process_gradient("w", gradient)
        assert result.kind == "sparse"
        assert torch.equal(result.to_dense(), reference.send(gradient))
        used = own.get_compression_statistics()["w"]["last_threshold"]
        assert used == pytest.approx(reference.used, rel=1e-6)


@pytest.mark.parametrize(
    ("count", "floor", "bound"), [(10_000, 0, "spread"), (10_000, 0.5, "floor"), (25, 0, "norm")]
)
def test_each_term_of_the_adaptive_threshold(manager, count, floor, bound):
    own, gradient = manager(adaptive_threshold=True, sparsity_threshold=floor), noise(count, 1)
    own.process_gradient("w", gradient)
    terms = {
        "spread": gradient.std(correction=0) / 10,
        "floor": floor,
        "norm": gradient.norm() / 100,
    }
    used = own.get_compression_statistics()["w"]["last_threshold"]
    assert used == pytest.approx(float(terms[bound]), rel=1e-5)


def test_an_element_at_the_threshold_waits_until_it_has_added_up(manager):
    own = manager(sparsity_threshold=0.1)
    gradient = [0.1, -0.1, 0.11] + [0] * 97
    assert own.process_gradient("w", gradient).to_dense()[:3].tolist() == pytest.approx(
        [0, 0, 0.11]
    )
    second = own.process_gradient("w", gradient).to_dense()
    assert second[:3].tolist() == pytest.approx([0.2, -0.2, 0.11])


@pytest.mark.parametrize(("least", "kind"), [(0.3, "sparse"), (0.301, "dense")])
def test_too_few_dropped_stays_dense(manager, least, kind):
    own = manager(sparsity_threshold=0.5, min_sparsity_ratio=least)
    gradient = torch.tensor([0.25] * 300 + [1.0] * 700)
    result = own.process_gradient("w", gradient)
    assert result.kind == kind
    assert own.residual("w").sum() == (75 if kind == "sparse" else 0)
    assert own.get_parameter_statistics("w")["average_sparsity"] == 0.3


def test_packing_decides_whether_sparse_is_smaller(manager):
    gradient = noise(8192, 0) * (torch.arange(8192) % 4 > 0)
    packed, plain = (manager(use_compression=on) for on in (True, False))
    assert packed.process_gradient("w", gradient).nbytes < 0.8 * gradient.nbytes
    assert plain.process_gradient("w", gradient).kind == "dense"
    few = gradient * (torch.arange(8192) < 400)
    smaller, larger = (own.process_gradient("w", few) for own in (packed, plain))
    assert smaller.nbytes < larger.nbytes < few.nbytes / 8
    assert torch.equal(smaller.to_dense(), larger.to_dense())


@pytest.mark.parametrize("shape", [(10_007,), (67, 131), (5, 9001), (300, 3), (7, 11, 130)])
@pytest.mark.parametrize("size", [5, 32])
def test_whole_blocks_are_kept_up_to_the_edges(manager, shape, size):
    elements = math.prod(min(size, length) for length in shape) if len(shape) == 2 else size
    settings = {"sparsity_threshold": math.sqrt(elements), "min_sparsity_ratio": 0}
    own, reference = manager(block_size=size, **settings), Reference(**settings)
    for step in range(3):
        gradient = noise(shape, step, 0.9)
        result = own.process_gradient_block_sparse("w", gradient)
        assert torch.equal(result.to_dense(), reference.send(gradient, size))
    assert 0 < own.get_parameter_statistics("w")["average_sparsity"] < 1


def test_the_shape_says_how_flat_data_is_tiled(manager):
    own = manager(block_size=2, sparsity_threshold=0.5)
    flat = [1.0] + [0.1] * 63
    tiled = own.process_gradient_block_sparse("a", flat, shape=[8, 8]).to_dense()
    assert tiled.nonzero().tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    runs = own.process_gradient_block_sparse("b", torch.tensor(flat).view(8, 8), 64).to_dense()
    assert runs.nonzero().tolist() == [[0], [1]]
    own.process_gradient("c", [0.0] * 64)
    assert torch.equal(own.process_gradient_block_sparse("c", flat, (8, 8)).to_dense(), tiled)


def test_any_real_numbers_will_do(manager):
    own, expected = manager(), noise((6, 50), 0).mul(3).round()
    forms = [
        expected.tolist(),
        expected.double().numpy(),
        expected.numpy().astype(np.int64)[::-1].copy()[::-1],
        expected.long(),
        expected.t().contiguous().t().requires_grad_(),
        expected.to_sparse(),
    ]
    for i, form in enumerate(forms):
        assert torch.equal(own.process_gradient(str(i), form).to_dense(), expected)


def test_a_parameter_can_have_a_threshold_of_its_own(manager):
    own, gradient = manager(adaptive_threshold=True), noise(5000, 0)

    def threshold_used(name):
        own.process_gradient(name, gradient)
        return own.get_compression_statistics()[name]["last_threshold"]

    own.set_parameter_threshold("early", 2)
    own.set_parameter_threshold("undone", 2)
    own.set_parameter_threshold("undone", None)
    assert own.process_gradient("early", gradient).kept == (gradient.abs() > 2).sum()
    assert threshold_used("undone") == threshold_used("late") == pytest.approx(0.1, rel=0.05)
    own.set_parameter_threshold("late", torch.tensor(0.0))
    assert (threshold_used("early"), threshold_used("late")) == (2, 0)
    own.set_parameter_threshold("early", None)
    assert 0.1 < threshold_used("early") < 0.5


def test_a_manager_that_is_not_enabled_passes_everything(manager):
    own, gradient = manager(enabled=False, sparsity_threshold=10), noise(500, 0).relu()
    for process in own.process_gradient, own.process_gradient_block_sparse:
        result = process("w", gradient)
        assert result.kind == "dense"
        assert torch.equal(result.to_dense(), gradient)
    assert own.get_parameter_statistics("w") is None


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("settings", [{}, {"adaptive_threshold": True}, {"enabled": False}])
def test_what_is_not_finite_is_refused_and_changes_nothing(manager, poison, settings):
    own, twin = (manager(sparsity_threshold=1, **settings) for _ in range(2))
    gradient = noise(9000, 0)
    for each in own, twin:
        each.process_gradient("layer.w", gradient)
    for process in own.process_gradient, own.process_gradient_block_sparse:
        with pytest.raises(gradd.InvalidArgumentError, match=r'"layer\.w" has a NaN or an inf'):
            process("layer.w", gradient.index_fill(0, torch.tensor(8999), poison))
    assert torch.equal(own.residual("layer.w"), twin.residual("layer.w"))
    assert bytes(own.process_gradient("layer.w", gradient)) == bytes(
        twin.process_gradient("layer.w", gradient)
    )
    assert own.get_compression_statistics() == twin.get_compression_statistics()
    assert own.get_parameter_statistics("layer.w") == twin.get_parameter_statistics("layer.w")


def test_what_fp16_cannot_hold_stays_in_the_residual(manager):
    own, gradient = manager(sparsity_threshold=6e4), torch.full((64,), 5e4, dtype=torch.float16)
    own.process_gradient("w", gradient)
    sent = own.process_gradient("w", gradient).to_dense()
    assert torch.equal(sent.float() + own.residual("w"), 2 * gradient.float())


@pytest.mark.parametrize(
    ("name", "gradient", "shape", "message"),
    [
        ("w", torch.ones(12), (5, 2), r"12 elements, which do not make the shape \(5, 2\)"),
        ("w", torch.ones(12), (-3, -4), "do not make the shape"),
        ("w", torch.ones(12), (3.0, 4), "do not make the shape"),
        ("w", torch.ones(12), "12", "do not make the shape"),
        ("w", torch.ones(12), (12,) + (1,) * 16, "17 dimensions"),
        (
            "w",
            torch.ones(13),
            None,
            "residual for 12 elements of float32, but this gradient has 13",
        ),
        ("w", torch.ones(12).bfloat16(), None, "of another dtype"),
        ("w", [[1.0], [1.0, 2.0]], None, "cannot read the gradient of 'w'"),
        ("w", "12", None, "cannot read"),
        ("w", None, None, "cannot read"),
        ("w", torch.ones(12) * 1j, None, "complex"),
        ("w", torch.ones(12, device="meta"), None, "cannot read"),
        ("", torch.ones(12), None, "must be a name"),
        (7, torch.ones(12), None, "must be a name"),
        ("w" * 256, torch.ones(12), None, "1 to 255 bytes"),
        ("\udc80", torch.ones(12), None, "UTF-8"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(manager, name, gradient, shape, message):
    own = manager(sparsity_threshold=2)
    own.process_gradient("w", torch.ones(3, 4))
    with pytest.raises(gradd.InvalidArgumentError, match=message):
        own.process_gradient(name, gradient, shape)
    assert torch.equal(own.residual("w"), torch.ones(3, 4))
    assert own.get_overall_statistics()["total_updates"] == 1


@pytest.mark.parametrize("threshold", [-1, math.nan, math.inf, 1e39, "1"])
def test_a_bad_threshold_is_refused(manager, threshold):
    own = manager()
    own.process_gradient("known", [1.0])
    for name in "known", "unknown":
        with pytest.raises(gradd.InvalidArgumentError, match="threshold"):
            own.set_parameter_threshold(name, threshold)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"sparsity_treshold": 1}, "sparsity_threshold"),
        ({"sparsity_threshold": -1}, "sparsity_threshold must be"),
        ({"min_sparsity_ratio": 2}, "from 0 to 1"),
        ({"block_size": 0}, "block_size must be"),
    ],
)
def test_bad_settings_are_refused(config, message):
    with pytest.raises(gradd.InvalidArgumentError, match=message):
        gradd.SparseUpdateManager(config)


def test_settings_come_from_a_file_or_a_jobs_config(tmp_path):
    (tmp_path / "sparse.json").write_text(json.dumps({"SparsityThreshold": 2}), "utf-8-sig")
    for config in tmp_path / "sparse.json", {"sparse": {"sparsity_threshold": 2}}:
        with gradd.SparseUpdateManager(config) as own:
            assert own.process_gradient("w", [1.0] * 99 + [3.0]).kept == 1


def test_a_named_manager_outlives_its_handle(manager, daemon):
    first, twin = gradd.SparseUpdateManager({"sparsity_threshold": 1}, job="kept"), manager()
    gradients = {"a": noise((40, 30), 1), "b": noise((), 2), "c": noise(99, 3).bfloat16()}
    for name, gradient in gradients.items():
        twin.set_parameter_threshold(name, 1)
        for each in first, twin:
            each.process_gradient(name, gradient)
    for each in first, twin:
        each.set_parameter_threshold("a", 1.5)
    del first, each
    gc.collect()

    second = manager("kept", sparsity_threshold=1)
    assert second.resumed
    for name, gradient in reversed(gradients.items()):
        assert bytes(second.process_gradient(name, gradient)) == bytes(
            twin.process_gradient(name, gradient)
        )
    assert second.get_compression_statistics() == twin.get_compression_statistics()
    assert daemon.ask("job", "kept")["state_bytes"] > 4 * 1300
    second.close()
    assert "kept" not in [job["name"] for job in daemon.ask("jobs")]
    with pytest.raises(gradd.Error, match="is closed"):
        second.process_gradient("a", gradients["a"])


def test_a_named_manager_starts_afresh_as_the_refusal_advises():
    gradd.SparseUpdateManager({"sparsity_threshold": 2}, job="old").process_gradient("w", [1] * 99)
    gc.collect()
    with pytest.raises(gradd.InvalidArgumentError, match='resume="never"'):
        gradd.SparseUpdateManager(job="old")
    with pytest.raises(gradd.InvalidArgumentError, match="resume must be"):
        gradd.SparseUpdateManager(job="old", resume="no")
    with gradd.SparseUpdateManager(job="old", resume="never") as own:
        assert not own.resumed
        assert own.residual("w") is None


def test_threads_share_a_manager(manager):
    own = manager(sparsity_threshold=1)

    def work(seed):
        reference = Reference(1)
        gradients = (noise(3000, 10 * seed + step) for step in range(10))
        return all(
            torch.equal(own.process_gradient(str(seed), g).to_dense(), reference.send(g))
            for g in gradients
        )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_a_parameter_that_does_not_fit_is_refused(start_daemon):
    start_daemon(config={"memory": {"hierarchical_memory": {"levels": [{"capacity_mb": 16}]}}})
    with gradd.SparseUpdateManager() as own:
        with pytest.raises(gradd.Error, match='"ram" is full') as refusal:
            own.process_gradient("large", torch.zeros(2_000_000))
        assert "int8" not in str(refusal.value)
        assert own.residual("large") is None
        assert own.process_gradient("small", torch.zeros(100)).kept == 0
