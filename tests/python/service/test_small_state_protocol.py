"""Small state as gradd.proto describes it: streamed, and handed to a new daemon."""

import numpy as np
import pytest
from generated_client import Code, fill, hand_back, noise, pb, pool_use

COUNT = 200


def started(new_session, state, **options):
    session = new_session().open(config={"precision": {"state": state}}, **options)
    fill(session, COUNT).step()
    return session


def decoded(session, name):
    dtype, data = session.buffers[0][name].dtype, session.read(0, name)
    if dtype == pb.DTYPE_BFLOAT16:
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    codes = np.frombuffer(data, np.uint8).astype(np.uint32)
    scales = np.frombuffer(session.read(0, f"{name}_scales"), np.uint8).astype(np.uint32)
    assert len(scales) == 4
    sign = codes & {pb.DTYPE_SIGNED_CODE: 128, pb.DTYPE_UNSIGNED_CODE: 0}[dtype]
    bits = (scales.repeat(64)[:COUNT] << 23) + ((codes - sign) << 20)
    return (np.where(codes == sign, 0, bits) | sign << 24).astype(np.uint32).view(np.float32)


@pytest.mark.parametrize(("state", "spacing"), [("bf16", 2**-7), ("int8", 2**-3)])
def test_streamed_state_is_read_and_written(new_session, state, spacing):
    session = started(new_session, state)
    gradient = noise(COUNT, 2)
    np.testing.assert_allclose(decoded(session, "exp_avg"), gradient / 10, rtol=spacing)
    np.testing.assert_allclose(decoded(session, "exp_avg_sq"), gradient**2 / 1000, rtol=spacing)

    twin = started(new_session, state, share=True)
    assert twin.contents().items() >= session.contents().items()
    for name in twin.buffers[0].keys() & {"exp_avg", "exp_avg_scales"}:
        for each in session, twin:
            each.write(0, name, each.read(0, name)[::-1])
    session.write(0, "gradient", gradient)
    for each in session, twin:
        each.step()
    assert twin.contents().items() >= session.contents().items()


@pytest.mark.parametrize("state", ["bf16", "int8"])
def test_a_new_daemon_goes_on_with_the_same_bits(start_daemon, new_session, state):
    first = start_daemon()
    old = started(new_session, state, share=True)
    charged = pool_use(first)
    first.process.kill()
    first.process.wait()

    second = start_daemon()
    assert hand_back(second.socket, old.opened.id, old.files()) == (Code.OK, "")
    session = new_session()
    session.call(open=pb.Open(id=old.opened.id, declarations=1))
    assert pool_use(second) == charged
    session.call(step=old.next_step())
    twin = started(new_session, state, share=True)
    twin.step()
    assert old.contents() == twin.contents()
