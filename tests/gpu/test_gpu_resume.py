"""GPU jobs that are resumed, checkpointed and restored, in every arrangement."""

import pytest
import torch
from arrangements import drive, every_arrangement, make, on_cpu, parameters
from posing import DEVICE, SIMULATED, on_the_host
from resuming import assert_identical, new_name
from twins import accumulating, assert_same, assert_same_state

import gradd


def blank(dtype=torch.float32, device=DEVICE):
    params = parameters(dtype, device)
    for each in params:
        each.data.zero_()
    return params


def uninterrupted(arrangement, steps, dtype=torch.float32, config=None):
    params = parameters(dtype)
    optimizer = make(arrangement, params, config=config)
    drive(optimizer, range(steps))
    return params, optimizer


@every_arrangement
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_resumed_job_has_the_same_bits(arrangement, dtype):
    job, config = new_name(), accumulating(2)
    drive(make(arrangement, parameters(dtype), config=config, job=job), range(3))
    drive(make(arrangement, blank(dtype), config=config, job=job), range(3, 4))
    params = blank(dtype)
    optimizer = make(arrangement, params, config=config, job=job, resume="must")
    optimizer.load_state_dict(optimizer.state_dict())
    drive(optimizer, range(4, 8))
    twins, reference = uninterrupted(arrangement, 8, dtype, config)
    assert_same(params, twins)
    assert_same_state(optimizer.state_dict(), reference.state_dict())
    optimizer.close()


@every_arrangement
def test_older_weights_are_refused_and_harm_nothing(arrangement):
    job = new_name()
    drive(make(arrangement, parameters(), job=job), range(2))
    params = blank()
    optimizer = make(arrangement, params, job=job)
    params[1].data.fill_(1)
    with pytest.raises(gradd.InvalidArgumentError, match="was overwritten"):
        drive(optimizer, [2])
    del optimizer
    params = blank()
    optimizer = make(arrangement, params, job=job)
    drive(optimizer, [2])
    assert_same(params, uninterrupted(arrangement, 3)[0])
    optimizer.close()


@every_arrangement
def test_weights_that_never_had_a_gradient_come_back(arrangement):
    job, params = new_name(), parameters()
    optimizer = make(arrangement, params, job=job)
    params[1].data.fill_(7)
    params[0].sum().backward()
    optimizer.step()
    expected = [each.clone() for each in on_cpu(params)]
    del optimizer
    params = blank()
    make(arrangement, params, job=job).close()
    assert_same(on_cpu(params), expected)


@every_arrangement
def test_a_run_is_rolled_back(arrangement, tmp_path):
    params, optimizer = uninterrupted(arrangement, 2, torch.bfloat16)
    optimizer.checkpoint(tmp_path).wait()
    drive(optimizer, range(2, 4))
    optimizer.restore(tmp_path)
    drive(optimizer, range(2, 5))
    assert_same(params, uninterrupted(arrangement, 5, torch.bfloat16)[0])


@every_arrangement
def test_weights_that_are_swapped_in_for_a_checkpoint(arrangement, tmp_path):
    params, optimizer = uninterrupted(arrangement, 2)
    kept = params[0].detach().clone()
    params[0].data.fill_(5)
    optimizer.checkpoint(tmp_path).wait()
    params[0].data.copy_(kept)
    drive(optimizer, [2])
    assert_same(params, uninterrupted(arrangement, 3)[0])
    others = blank()
    make(arrangement, others).restore(tmp_path)
    assert others[0].eq(5).all()


@every_arrangement
def test_a_checkpoint_dir_serves_another_device_but_a_live_job_does_not(arrangement, tmp_path):
    job = new_name()
    config = {"fault_tolerance": {"checkpoint_dir": tmp_path, "checkpoint_interval": 2}}
    drive(make(arrangement, parameters(), config=config, job=job), range(3))
    with on_the_host(), pytest.raises(gradd.InvalidArgumentError, match="but was on a GPU"):
        make(arrangement, blank(device="cpu"), config=config, job=job)
    make(arrangement, blank(), config=config, job=job).close()
    twins = on_cpu(uninterrupted(arrangement, 4)[0])
    params = blank()
    optimizer = make(arrangement, params, config=config, job=job, resume="must")
    drive(optimizer, [2])
    optimizer.close()
    assert_same(params, uninterrupted(arrangement, 3)[0])
    with on_the_host():
        params = blank(device="cpu")
        optimizer = gradd.AdamW(params, config=config, job=job, resume="must")
        drive(optimizer, range(2, 4))
        optimizer.close()
    assert_same(params, twins)


@pytest.mark.skipif(SIMULATED, reason="needs torch's own CUDA generator")
def test_buffers_and_the_gpus_random_state():
    def run(job, seed, stop):
        torch.manual_seed(seed)
        layers = torch.nn.Linear(6, 9), torch.nn.BatchNorm1d(9), torch.nn.Dropout(0.3)
        model = torch.nn.Sequential(*layers).to(DEVICE)
        optimizer = gradd.AdamW(model.named_parameters(), job=job)
        optimizer.track(model)
        for _ in range(optimizer.completed_steps, stop):
            optimizer.zero_grad()
            model(torch.randn(8, 6, device=DEVICE)).square().mean().backward()
            optimizer.step()
        return model, optimizer

    job = new_name()
    run(job, 0, 3)
    model, optimizer = run(job, 1, 6)
    optimizer.close()
    assert_identical(model.state_dict(), run(None, 0, 6)[0].state_dict())
