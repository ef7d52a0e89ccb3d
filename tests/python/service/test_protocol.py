"""What gradd.proto promises, through a client generated from it alone."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from generated_client import (
    Code,
    Refused,
    ask,
    assert_serves,
    fill,
    groups,
    job_names,
    noise,
    pb,
    pool_use,
    tensor,
)


def raw(values):
    return values.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize(
    ("rule", "reference", "hyper"),
    [
        ("adamw", torch.optim.AdamW, {"lr": 0.02}),
        ("adam", torch.optim.Adam, {"lr": 0.02, "amsgrad": True}),
        ("sgd", torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        ("adagrad", torch.optim.Adagrad, {"lr": 0.2, "initial_accumulator_value": 0.1}),
    ],
)
def test_streamed_training_follows_torch(new_session, rule, reference, hyper):
    torch.manual_seed(0)
    inputs = torch.randn(64, 4)
    targets = (inputs[:, 0] * inputs[:, 1] > 0).long()
    model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))
    twin = copy.deepcopy(model)
    optimizer = reference(twin.parameters(), **hyper)

    session = new_session().open(rule=rule)
    session.hypers = [hyper]
    session.declare(*(tensor(*p.shape, name=name) for name, p in model.named_parameters()))
    for number, parameter in enumerate(model.parameters()):
        session.write(number, "weights", raw(parameter))

    losses = []
    for _ in range(60):
        for each in (twin, model):
            each.zero_grad()
            loss = torch.nn.functional.cross_entropy(each(inputs), targets)
            loss.backward()
        losses.append(loss.item())
        norm = torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.2)
        optimizer.step()
        for number, parameter in enumerate(model.parameters()):
            session.write(number, "gradient", raw(parameter.grad))
        assert session.step(max_grad_norm=0.2).grad_norm == pytest.approx(norm.item(), rel=1e-3)
        for number, parameter in enumerate(model.parameters()):
            parameter.data = torch.from_numpy(session.floats(number)).view_as(parameter)

    assert losses[-1] < 0.8 * losses[0]
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-5)


def test_streaming_and_shared_memory_give_the_same_bits(new_session):
    kinds = [
        (1_200_003, torch.float32, torch.float32),
        (2_200_001, torch.bfloat16, torch.bfloat16),
        (4097, torch.float16, torch.float32),
        (1, torch.bfloat16, torch.float32),
    ]
    wire = {
        torch.float32: pb.DTYPE_FLOAT32,
        torch.bfloat16: pb.DTYPE_BFLOAT16,
        torch.float16: pb.DTYPE_FLOAT16,
    }
    config = {"memory": {"gradient_accumulation": {"accumulation_steps": 2}}}
    results = []
    for share in (False, True):
        session = new_session().open(config=config, share=share)
        session.hypers = [{"lr": 0.1, "amsgrad": 1}]
        session.declare(*(tensor(n, dtype=wire[w], gradient_dtype=wire[g]) for n, w, g in kinds))
        first = [raw(torch.from_numpy(noise(n)).to(dtype)) for n, dtype, _ in kinds]
        for number, weights in enumerate(first):
            session.write(number, "weights", weights)
        answers = []
        for step in range(1, 4):
            for number, (count, _, dtype) in enumerate(kinds):
                gradient = torch.from_numpy(noise(count, step)).to(dtype)
                session.write(number, "gradient", raw(gradient))
            answers.append(session.step(max_grad_norm=1))
        assert [answer.updated for answer in answers] == [False, True, False]
        contents = session.contents()
        assert all(contents[number, "weights"] != old for number, old in enumerate(first))
        results.append((answers, contents))

    (streamed_answers, streamed), (shared_answers, shared) = results
    assert streamed_answers == shared_answers
    assert streamed.keys() == shared.keys()
    assert [key for key in streamed if streamed[key] != shared[key]] == []


def test_pipelined_requests_are_answered_in_order(new_session):
    session = new_session()
    session.send(open=pb.Open(rule="sgd"))
    session.send(declare=pb.Declare(groups=groups({}), tensors=[tensor()]))
    session.send(write=pb.Write(buffer="weights", data=bytes(4)))
    for number in range(1, 51):
        session.send(write=pb.Write(buffer="gradient", data=np.float32(-1).tobytes()))
        session.send(read=pb.Read(buffer="nothing"))
        session.send(step=pb.Step(number=number, groups=groups({"lr": 1}), ready=[0]))
        session.send(read=pb.Read(buffer="weights", size=4))

    assert [type(session.receive()) for _ in range(3)] == [pb.Opened, pb.Declared, pb.Done]
    for number in range(1, 51):
        assert session.receive() == pb.Done()
        with pytest.raises(Refused, match="no buffer"):
            session.receive()
        assert session.receive().progress.completed_steps == number
        assert session.receive().data == np.float32(number).tobytes()


def test_a_repeated_step_gets_its_answer_again_and_applies_nothing(new_session):
    session = fill(new_session().open())
    request = session.next_step(max_grad_norm=1)
    answer = session.call(step=request)
    session.write(0, "gradient", noise(100, 3))
    before = session.contents()
    assert answer.updated
    assert session.call(step=request) == answer
    assert session.contents() == before


def test_restore_and_written_state_continue_a_job_exactly(new_session):
    config = {
        "precision": {"loss_scale": "dynamic"},
        "memory": {"gradient_accumulation": {"accumulation_steps": 2}},
    }

    def train(session, steps):
        for step in steps:
            session.write(0, "gradient", noise(100, step))
            answer = session.step(overflow=step == 0)
        return answer

    first = fill(new_session().open(config=config))
    saved = train(first, range(5)).progress
    assert saved == pb.Progress(
        completed_steps=5,
        completed_updates=1,
        loss_scale=2**15,
        good_updates=1,
        accumulated_steps=1,
        world_size=1,
    )
    second = fill(new_session().open(config=config))
    for (number, name), data in first.contents().items():
        second.write(number, name, data)
    assert second.call(restore=saved) == saved
    second.steps = 5

    assert train(second, range(5, 8)) == train(first, range(5, 8))
    assert second.contents() == first.contents()


def test_restore_forgets_the_stored_answer(new_session):
    session = fill(new_session().open(rule="sgd"))
    session.step(groups=groups({"lr": 1}))
    session.call(restore=pb.Progress())
    session.write(0, "gradient", noise(100, 2))
    session.step(number=1, groups=groups({"lr": 1}))
    assert np.array_equal(session.floats(0), noise(100, 1) - noise(100, 2) - noise(100, 2))


@pytest.mark.parametrize("share", [False, True])
def test_tensors_and_groups_can_be_added_later(new_session, share):
    session = fill(new_session().open(share=share))
    session.step()
    old = session.contents()

    session.hypers = [{}, {"lr": 0.5, "weight_decay": 0}]
    declared = session.declare(tensor(3, 0), tensor(7, group=1), tensor(0))
    assert all(extent.offset > 0 and extent.offset % (2 << 20) == 0 for extent in declared.extents)
    assert not session.floats(2).any()
    session.write(2, "weights", bytes(28))
    session.write(2, "gradient", np.ones(7, np.float32))
    session.step(ready=[3, 2, 1])

    np.testing.assert_allclose(session.floats(2), -0.5, rtol=1e-6)
    assert session.read(2, "step") == np.float64(1).tobytes()
    assert old.items() <= session.contents().items()


@pytest.mark.parametrize(
    ("rule", "hyper", "buffer"),
    [("adamw", {"amsgrad": 1}, "max_exp_avg_sq"), ("sgd", {"momentum": 0.9}, "momentum_buffer")],
)
def test_state_turned_on_later_is_charged(start_daemon, new_session, rule, hyper, buffer):
    daemon = start_daemon()
    session = fill(new_session().open(rule=rule), 1024)
    before = pool_use(daemon)
    with pytest.raises(Refused) as refusal:
        session.read(0, buffer)
    assert refusal.value.code == Code.NOT_FOUND

    for _ in range(2):
        session.write(0, "gradient", noise(1024))
        session.step(groups=groups(hyper))
        assert pool_use(daemon) == before + 4096
    assert session.floats(0, buffer).all()
    assert ask(daemon, "GetJob", session.name).bytes_by_level == {"ram": before + 4096}
    session.close()
    assert pool_use(daemon) == 0


@pytest.mark.parametrize("buffer", ["weights", "gradient"])
def test_writing_can_start_again(new_session, buffer):
    session = new_session().open()
    session.declare(tensor(4))
    for offset, data in [(0, b"a" * 12), (0, b"b" * 4), (4, b"c" * 4), (8, b"d" * 8)]:
        session.call(write=pb.Write(buffer=buffer, offset=offset, data=data))
    assert session.read(0, buffer) == b"bbbbccccdddddddd"


def test_whole_weights_can_be_overwritten_in_part(new_session):
    session = fill(new_session().open())
    for offset in (40, 0):
        session.call(write=pb.Write(buffer="weights", offset=offset, data=bytes(4)))
    assert np.flatnonzero(session.floats(0) == 0).tolist() == [0, 10]
    assert session.step().updated


def test_a_session_can_open_another_job_after_close(new_session, daemon):
    session = new_session().open("one")
    session.close()
    session.open("two")
    assert {"one", "two"} & set(job_names(daemon)) == {"two"}


def test_many_jobs_at_once_stay_apart(start_daemon, new_session):
    daemon = start_daemon()

    def train(index):
        session = new_session().open(f"job-{index}", "sgd", share=index % 2)
        session.declare(tensor(5000))
        session.write(0, "weights", bytes(20000))
        for _ in range(10):
            session.write(0, "gradient", np.full(5000, -index, np.float32))
            session.step(groups=groups({"lr": 1}))
        return set(session.floats(0))

    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(train, range(16))) == [{10 * index} for index in range(16)]
    jobs = ask(daemon, "ListJobs").jobs
    assert len(jobs) == 16
    assert pool_use(daemon) == sum(job.bytes_by_level["ram"] for job in jobs)
    assert_serves(daemon)
