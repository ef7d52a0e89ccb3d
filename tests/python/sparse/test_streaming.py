"""libgradd's manager and streamed gradients, for a client that shares no memory."""

import contextlib
import ctypes
from ctypes import byref, c_uint64, c_void_p

import pytest
import torch

import gradd
from gradd import _native
from sifting import Reference, noise

CONFIG = b'{"sparse": {"enabled": true, "sparsity_threshold": 1}}'
COUNT = 700_001
DTYPES = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}


@contextlib.contextmanager
def streaming(rule, config=CONFIG):
    """Yields a function that calls gradd_job_NAME."""
    library, client, job = _native.library(), c_void_p(), c_void_p()
    _native.call(library.gradd_connect, None, client)
    options = _native.JobOptions(rule, b"streaming", config, True)
    _native.call(library.gradd_job_open, client, options, job)

    def call(name, *arguments):
        failure = _native.Failure()
        if getattr(library, f"gradd_job_{name}")(job, *arguments, byref(failure)):
            raise failure.exception()

    try:
        yield call
    finally:
        call("close")
        library.gradd_job_free(job)
        library.gradd_disconnect(client)


def span(tensor):
    return c_void_p(tensor.data_ptr()), c_uint64(tensor.nbytes)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_streamed_step_sends_no_zeros_and_has_the_same_bits(daemon, dtype):
    weights = torch.nn.Parameter(noise(COUNT, 0).to(dtype))
    with streaming(b"adamw") as call:
        call("declare", _native.Tensor(b"w", (c_uint64 * 1)(COUNT), 1, 0, DTYPES[dtype]), 1)
        call("write", 0, b"weights", *span(weights))
        optimizer = gradd.AdamW([weights], config={"sparse": {"enabled": True}})
        optimizer.sparse.set_parameter_threshold(weights, 1)
        for step in range(1, 4):
            weights.grad = torch.where(noise(COUNT, -step) > 1.3, noise(COUNT, step), 0).to(dtype)
            call("write", 0, b"gradient", *span(weights.grad))
            call("step", None)
            optimizer.step()
        call("read", 0, b"weights", *span(streamed := torch.empty_like(weights)))
        assert torch.equal(streamed, weights)
        overall = daemon.ask("sparse", "streaming")["overall"]
        assert overall["streamed_dense_bytes"] == 3 * weights.nbytes
        assert overall["streamed_bytes"] < 0.2 * overall["streamed_dense_bytes"]

        call("write", 0, b"gradient", *span(dense := noise(COUNT, 9).to(dtype)))
        more = daemon.ask("sparse", "streaming")["overall"]["streamed_bytes"]
        assert more - overall["streamed_bytes"] == dense.nbytes


def test_a_streaming_manager():
    reference, result = Reference(1), _native.Processed()
    with streaming(b"none") as call:
        for step in range(3):
            values = noise(COUNT, step, 1 + step)
            call("process", _native.Gradient(b"w", values.data_ptr(), COUNT, None, 0, 1), result)
            payload = gradd.Payload(ctypes.string_at(result.payload, result.size))
            assert torch.equal(payload.to_dense(), reference.send(values))
        assert result.size > 2 << 20
        call("read", result.tensor, b"residual", *span(residual := torch.empty(COUNT)))
        assert torch.equal(residual, reference.residual)

        wrong = _native.Gradient(b"w", values.data_ptr(), COUNT, (c_uint64 * 2)(7, 5), 2, 1)
        with pytest.raises(gradd.InvalidArgumentError, match="has 35 elements, but its gradient"):
            call("process", wrong, result)
    with streaming(b"sgd") as call, pytest.raises(gradd.Error, match="is an optimizer"):
        call("process", wrong, result)
