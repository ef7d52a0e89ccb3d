"""Gradients as lists of rows, from a client that knows only gradd.proto."""

import mmap
import threading

import numpy as np
import pytest
from generated_client import PIECE, Code, Refused, noise, pb, pool_use, tensor

ROWS, WIDTH = 5000, 70
both_ways = pytest.mark.parametrize("share", [False, True], ids=["streamed", "shared"])


def start(session, share, rule="sgd", **fields):
    session.hypers = [{"lr": 1}]
    session.open(rule=rule, share=share).declare(tensor(ROWS, WIDTH, name="table", **fields))
    session.write(0, "weights", noise(ROWS * WIDTH))
    return session


def put(session, indices, values):
    """Returns the list, and a view of its indices if they are shared."""
    data = bytes(np.asarray(indices, np.int64)) + bytes(values)
    room = session.call(reserve_rows=pb.ReserveRows(size=len(data), rows=len(indices)))
    rows = pb.Rows(dimensions=1, count=len(indices), size=len(data))
    if session.fds:
        memory = mmap.mmap(session.fds[pb.REGION_STATE], room.size, offset=room.offset)
        memory[: len(data)] = data
        return rows, np.frombuffer(memory, np.int64, len(indices))
    for offset in range(0, len(data), PIECE):
        session.call(write=pb.Write(rows=True, offset=offset, data=data[offset : offset + PIECE]))
    return rows, None


@both_ways
def test_rows_are_summed_in_their_order(new_session, share):
    session, expected = start(new_session(), share), noise(ROWS * WIDTH).reshape(ROWS, WIDTH)
    for count in 3, 2 * ROWS, 0, 40:
        indices = np.random.default_rng(count).integers(ROWS, size=count)
        values, summed = noise(count * WIDTH, count), np.zeros_like(expected)
        np.add.at(summed, indices, values.reshape(count, WIDTH))
        expected -= summed
        rows = put(session, indices, values)[0] if count else pb.Rows(dimensions=1)
        session.step(ready=[], rows=[rows])
        assert np.array_equal(session.floats(0), expected.ravel())


BAD_LISTS = {
    "no such tensor": ({"tensor": 1}, "no tensor 1"),
    "too many indices": ({"dimensions": 3}, "has 2 dimensions"),
    "a size that disagrees": ({"size": 580}, "cannot be 580 bytes"),
    "a count that overflows": ({"count": 2 + (1 << 59)}, "cannot be 576 bytes"),
    "more rows than the room": ({"count": 3, "size": 864}, "ReserveRows"),
    "beyond the room": ({"offset": 4000}, "not within"),
    "an offset that overflows": ({"offset": 2**64 - 8}, "not within"),
    "misaligned": ({"offset": 4}, "multiple of 8"),
}


@both_ways
def test_a_bad_list_changes_nothing(new_session, share):
    session = start(new_session(), share, "adagrad")
    before = session.contents()
    rows, _ = put(session, [4, 2], noise(2 * WIDTH))
    good = {field.name: value for field, value in rows.ListFields()}
    for fields, words in BAD_LISTS.values():
        with pytest.raises(Refused, match=words) as refusal:
            session.step(ready=[], rows=[pb.Rows(**good | fields)])
        assert refusal.value.code == Code.INVALID_ARGUMENT
    with pytest.raises(Refused, match="twice"):
        session.step(ready=[], rows=[rows, rows])
    session.write(0, "gradient", before[0, "gradient"])
    with pytest.raises(Refused, match="twice"):
        session.step(ready=[0], rows=[rows])
    assert session.contents() == before
    assert session.step(ready=[], rows=[rows]).updated


def test_streamed_rows_must_arrive_whole_and_anew(new_session):
    session = start(new_session(), False, "sparse_adam")
    assert "gradient" not in session.buffers[0]
    with pytest.raises(Refused, match="ReserveRows"):
        session.call(write=pb.Write(rows=True, data=bytes(8)))
    rows, _ = put(session, [4, 2], noise(2 * WIDTH))
    session.step(ready=[], rows=[rows])
    for written in 0, rows.size - 4:
        session.call(write=pb.Write(rows=True, data=bytes(written)))
        with pytest.raises(Refused, match="write all of them"):
            session.step(ready=[], rows=[rows])
    with pytest.raises(Refused, match="in order"):
        session.call(write=pb.Write(rows=True, offset=rows.size, data=bytes(4)))
    with pytest.raises(Refused, match="buffer"):
        session.call(write=pb.Write(rows=True, buffer="weights", data=bytes(4)))


def test_rows_that_are_scattered_in_memory_are_refused(new_session):
    session = start(new_session(), True, order=[1, 0])
    with pytest.raises(Refused, match="an index for each of its dimensions"):
        session.step(ready=[], rows=[put(session, [1], noise(WIDTH))[0]])


def test_a_larger_room_replaces_the_last(daemon, new_session):
    session = start(new_session(), True)
    before = pool_use(daemon)
    for size in 1 << 20, 8 << 20, 4096:
        room = session.call(reserve_rows=pb.ReserveRows(size=size, rows=1000))
    assert room.size == 8 << 20
    assert pool_use(daemon) - before == room.size + 32 * room.rows
    for size, code in (1 << 47, Code.RESOURCE_EXHAUSTED), (2**64 - 1, Code.INVALID_ARGUMENT):
        with pytest.raises(Refused) as refusal:
            session.call(reserve_rows=pb.ReserveRows(size=size))
        assert refusal.value.code == code


def test_indices_that_change_during_a_step_harm_no_runner(daemon, new_session):
    session = start(new_session(), True)
    rows, indices = put(session, np.arange(ROWS)[::-1].copy(), noise(ROWS * WIDTH))
    done = threading.Event()

    def scribble():
        while not done.is_set():
            indices[ROWS // 2] = 1 << 40
            indices[ROWS // 2] = 7

    thread = threading.Thread(target=scribble)
    thread.start()
    refusals = []
    try:
        for _ in range(12):
            try:
                session.step(ready=[], rows=[rows])
            except Refused as refusal:
                refusals.append(str(refusal))
    finally:
        done.set()
        thread.join()
    assert all(f"index {1 << 40}" in refusal for refusal in refusals)
    assert session.step(ready=[], rows=[rows]).progress.completed_steps == 13 - len(refusals)
    assert daemon.ask("job", session.name)["runner_restarts"] == 0


@both_ways
def test_a_window_takes_in_what_the_client_writes_to_its_accumulator(new_session, share):
    session = new_session()
    session.hypers = [{"lr": 2}]
    config = {"memory": {"gradient_accumulation": {"accumulation_steps": 2}}}
    session.open(rule="sgd", config=config, share=share).declare(tensor(ROWS, WIDTH))
    expected, ones = np.zeros((ROWS, WIDTH), np.float32), np.ones(WIDTH, np.float32)
    session.write(0, "weights", expected)
    for step in range(8):
        if step in (3, 6):  # within a window it counts, and between two it does not
            accumulator = session.floats(0, "accumulator")
            accumulator[-step] = 5
            session.write(0, "accumulator", accumulator)
            expected.ravel()[-step] -= 5 * (step % 2)
        session.step(ready=[], rows=[put(session, [100 * step], ones)[0]])
        expected[100 * step] -= 1
    assert np.array_equal(session.floats(0), expected.ravel())
