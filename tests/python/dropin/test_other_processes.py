"""Ranks, forks and other libraries in the trainer's process."""

import os

import pytest
import torch
from trainers import launched
from twins import assert_drop_in, assert_same, drive, parameters, train

import gradd
from daemons import wait_until


def test_ddp(tmp_path):
    with (
        launched("ddp", 0, tmp_path / "store", GLOO_SOCKET_IFNAME="lo") as first,
        launched("ddp", 1, tmp_path / "store", GLOO_SOCKET_IFNAME="lo") as second,
    ):
        assert (first.wait(120), second.wait(120)) == (0, 0)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_forking_data_loader_workers():
    def script(model, make):
        optimizer = make(model.parameters())
        loader = torch.utils.data.DataLoader(
            range(4), batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=60
        )
        for _ in range(2):
            train(model, optimizer, loader)

    assert_drop_in(script)


def test_a_forked_child_can_neither_use_nor_end_the_job():
    params, twins = parameters([(4,)]), parameters([(4,)])
    optimizer = gradd.AdamW(params)
    drive(optimizer, [0])
    child = os.fork()
    if child == 0:
        status = 1
        try:
            for call in optimizer.step, lambda: gradd.AdamW(twins):
                with pytest.raises(gradd.Error, match="spawn"):
                    call()
            optimizer.close()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    drive(optimizer, [1])
    drive(gradd.AdamW(twins), range(2))
    assert_same(params, twins)


def test_a_forked_childs_writes_stay_its_own():
    params, twins = parameters(), parameters()
    optimizer, reference = gradd.AdamW(params), gradd.AdamW(twins)
    drive(optimizer, [0])
    moment = optimizer.state[params[0]]["exp_avg"]
    child = os.fork()
    if child == 0:
        for tensor in params[0].data, params[0].grad, moment:
            tensor.fill_(100)
        os._exit(int(params[0][0, 0] != 100))
    assert os.waitpid(child, 0)[1] == 0
    drive(reference, [0])
    optimizer.step()
    reference.step()
    assert_same(params, twins)


def test_a_forked_child_keeps_the_snapshot_that_it_was_given():
    optimizer = gradd.AdamW(parameters())
    drive(optimizer, [0])
    moment = optimizer.state_dict()["state"][0]["exp_avg"]
    expected = moment.clone()
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        os.read(reading, 1)
        os._exit(int(not torch.equal(moment, expected)))
    drive(optimizer, [1])
    os.write(writing, b"x")
    assert os.waitpid(child, 0)[1] == 0
    os.close(reading)
    os.close(writing)


def test_a_killed_trainers_job_ends_though_its_child_lives(start_daemon):
    daemon = start_daemon()
    with launched("leave_a_child") as trainer:
        assert trainer.stdout.readline() == "forked\n"
        assert [job["trainer_pid"] for job in daemon.ask("jobs")] == [trainer.pid]
        trainer.kill()
        wait_until(lambda: not daemon.ask("jobs"), "the job to end")
        print(file=trainer.stdin, flush=True)
        assert trainer.stdout.readline() == "alive\n"


@pytest.mark.parametrize("first", ["grpcio", "gradd"])
def test_beside_grpcio(first):
    pytest.importorskip("grpc")
    with launched("beside_grpcio", first) as trainer:
        assert trainer.wait(120) == 0
