"""A named job's weights and state come back to its next trainer, or it is refused unharmed."""

import copy
import logging
import signal

import pytest
import torch
from resuming import PARTS, Run, assert_identical, assert_survives, crash, new_name
from torch import nn
from trainers import launched
from twins import (
    HALVES,
    STATEFUL,
    accumulating,
    assert_same,
    assert_same_state,
    clones,
    drive,
    network,
    noise,
    parameters,
    train,
)

import gradd
from daemons import wait_until

pytestmark = pytest.mark.filterwarnings("error:gradd")


def test_a_crash_after_each_part_of_a_step():
    assert_survives(Run, *((2 * i + 1, part) for i, part in enumerate(PARTS)))


@pytest.mark.parametrize("rule", STATEFUL)
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_rule_keeps_its_state_and_its_masters(rule, dtype):
    assert_survives(type("Half", (Run,), {"rule": rule, "dtype": dtype}), (3, "backward"))


def test_accumulated_gradients_and_the_loss_scale_survive():
    config = accumulating(3) | {"precision": {"loss_scale": "dynamic"}}
    assert_survives(Run, (1, "epilogue"), (4, "backward"), config=config, max_grad_norm=0.5)


def test_a_trainer_that_is_really_killed():
    job = new_name()
    with launched("killed", job, 3, "step") as trainer:
        assert trainer.wait(120) == -signal.SIGKILL
    assert_identical(Run(job, life=1, resume="must").finish(), Run().finish())


def test_a_resume_that_takes_no_step_changes_nothing():
    assert_survives(Run, (3, "step"), (4, "forward"), (4, "backward"))


def leave(steps=3, model=network, **options):
    """A detached job's name, and its model and optimizer as they would be without the crash."""
    job, trained = new_name(), model()
    train(trained, gradd.AdamW(trained.named_parameters(), job=job, **options), range(steps))
    twin = model()
    reference = gradd.AdamW(twin.named_parameters(), **options)
    train(twin, reference, range(steps))
    return job, twin, reference


def assert_unharmed(job, twin, reference, **options):
    model = network()
    optimizer = gradd.AdamW(model.named_parameters(), job=job, resume="must", **options)
    assert_same(model, twin)
    for pair in (model, optimizer), (twin, reference):
        train(*pair, range(3, 5))
    assert_same(model, twin)
    assert_same_state(optimizer.state_dict(), reference.state_dict())
    optimizer.close()


def test_a_resume_is_logged(caplog):
    job, *_ = leave()
    optimizer = gradd.AdamW(network().named_parameters(), job=job)
    assert (optimizer.resumed, optimizer.completed_steps) == (True, 3)
    said = f'gradd: resumed job "{job}" after step 3, from the daemon\'s memory'
    assert caplog.record_tuples == [("gradd", logging.WARNING, said)]
    optimizer.close()


def test_never_starts_afresh():
    job, *_ = leave()
    model = network()
    optimizer = gradd.SGD(model.parameters(), job=job, resume="never")
    assert (optimizer.resumed, optimizer.completed_steps) == (False, 0)
    assert_same(model, network())
    optimizer.close()


def test_must_needs_a_job_and_leaves_none(daemon):
    with pytest.raises(gradd.InvalidArgumentError, match="does not have it"):
        gradd.AdamW(parameters(), job="absent", resume="must")
    assert "absent" not in [job["name"] for job in daemon.ask("jobs")]


def test_a_job_without_a_step_is_not_resumed():
    job, *_ = leave(steps=0)
    optimizer = gradd.SGD(parameters(), job=job)
    assert not optimizer.resumed
    optimizer.close()


def replaced(name, value):
    return [(key, value if key == name else p) for key, p in network().named_parameters()]


def test_each_difference_is_refused_by_name_and_harms_nothing(daemon):
    job, twin, reference = leave()
    same = list(network().named_parameters())
    regrouped = [{"params": same[:3]}, {"params": same[3:]}]
    transposed = nn.Parameter(torch.ones(6, 9).t())
    for params, options, message in [
        (replaced("2.bias", nn.Parameter(torch.ones(4))), {}, r"'2.bias' has the shape \[4\]"),
        (replaced("0.bias", nn.Parameter(torch.ones(9).half())), {}, "'0.bias' is torch.float16"),
        (replaced("0.weight", transposed), {}, "'0.weight' has the strides"),
        (same[:3], {}, "'2.bias' is missing"),
        ([*same, ("more", nn.Parameter(torch.ones(1)))], {}, "'more' is new"),
        (regrouped, {}, "'2.bias' is missing"),
        (same, {"lr": 0.5}, "lr is 0.5, but was 0.001"),
        (same, {"betas": (0.8, 0.999)}, r"betas is \(0.8"),
        (same, {"max_grad_norm": 1}, "max_grad_norm is 1.0, but was None"),
        (same, {"config": accumulating(2)}, "accumulation_steps"),
    ]:
        tensors = [p for _, p in (same if params is regrouped else params)]
        before = clones(tensors)
        with pytest.raises(gradd.InvalidArgumentError, match=f"cannot resume job .*{message}"):
            gradd.AdamW(params, job=job, **options)
        assert_same(tensors, before)
        wait_until(lambda: daemon.ask("job", job)["state"] == "detached", "the job to be left")
    with pytest.raises(gradd.InvalidArgumentError, match="the rule is sgd, but was adamw"):
        gradd.SGD(same, job=job)
    reference.param_groups[0]["fused"] = True  # which means nothing
    assert_unharmed(job, twin, reference, fused=True)


def test_parameters_are_matched_by_name():
    job, twin, _ = leave()
    model = network()
    optimizer = gradd.AdamW(reversed(list(model.named_parameters())), job=job)
    assert_same(model, twin)
    optimizer.close()


@pytest.mark.parametrize(
    ("rank", "size"), [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")]
)
def test_a_named_job_under_a_launcher_needs_its_other_ranks(monkeypatch, rank, size):
    monkeypatch.delenv("MASTER_PORT", raising=False)
    monkeypatch.setenv(size, "2")
    with pytest.raises(gradd.InvalidArgumentError, match=f"{size} is 2, but {rank} is ''"):
        gradd.AdamW(parameters(), job="ranked")
    monkeypatch.setenv(rank, "1")
    with pytest.raises(gradd.InvalidArgumentError, match="set MASTER_ADDR and MASTER_PORT"):
        gradd.AdamW(parameters(), job="ranked")
    gradd.AdamW(parameters()).close()
    monkeypatch.setenv(size, "1")
    gradd.AdamW(parameters(), job="ranked").close()


@pytest.mark.parametrize("pagemap", [True, False])
@pytest.mark.parametrize("how", ["load_state_dict", "one element", "replace"])
def test_older_weights_over_a_resumed_job_are_refused(monkeypatch, how, pagemap):
    if not pagemap:
        monkeypatch.setattr(gradd._provisional, "_pagemap_works", lambda: False)
    job, twin, reference = leave()
    model = network()
    optimizer = gradd.AdamW(model.named_parameters(), job=job)
    if how == "load_state_dict":
        model.load_state_dict(network().state_dict())
    elif how == "one element":
        model[0].weight.data[8, 5] = 0
    else:
        model[0].weight.data = torch.zeros(9, 6)
    for _ in range(2):
        with pytest.raises(gradd.InvalidArgumentError, match=r"'0\.weight' was overwritten"):
            train(model, optimizer, [3])
    del optimizer
    assert_unharmed(job, twin, reference)


def test_the_same_weights_and_state_may_be_loaded_again():
    job, twin, reference = leave(model=lambda: network().bfloat16())
    model = network().bfloat16()
    optimizer = gradd.AdamW(model.named_parameters(), job=job)
    optimizer.load_state_dict(optimizer.state_dict())  # as Accelerate does
    optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
    model.load_state_dict(twin.state_dict())
    for pair in (model, optimizer), (twin, reference):
        train(*pair, range(3, 6))
    assert_same_state(optimizer.state_dict(), reference.state_dict())
    assert_same(model, twin)
    optimizer.close()


@pytest.mark.parametrize("steps", [3, 4])
def test_a_round_trip_within_and_between_windows_of_accumulation(steps):
    job, *_ = leave(steps, config=accumulating(2))
    optimizer = gradd.AdamW(network().named_parameters(), job=job, config=accumulating(2))
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.close()


def test_other_state_over_a_resumed_job_is_refused():
    job, twin, reference = leave()
    model = network()
    optimizer = gradd.AdamW(model.named_parameters(), job=job)
    for cls, steps, message in [
        (gradd.AdamW, range(2), "of step 2"),
        (torch.optim.AdamW, range(2), "of step 2"),
        (gradd.AdamW, range(10, 13), "is not its own"),
    ]:
        other = network()
        older = cls(other.parameters(), lr=0.5)
        train(other, older, steps)
        with pytest.raises(gradd.InvalidArgumentError, match=f"after step 3, and .*{message}"):
            optimizer.load_state_dict(older.state_dict())
    assert optimizer.param_groups[0]["lr"] == 1e-3
    del optimizer
    assert_unharmed(job, twin, reference)


def test_a_script_that_clamps_its_weights_says_so():
    class Clamping(Run):
        dtype = torch.bfloat16

        def loss(self, step):
            self.optimizer.allow_changes()
            with torch.no_grad():
                self.model[0].weight.clamp_(-0.2, 0.2)
            return super().loss(step)

    assert_survives(Clamping, (4, "step"))


def test_weights_are_not_copied_and_views_of_them_follow():
    job, twin, reference = leave()
    model = network()
    held = model.state_dict() if hasattr(torch.UntypedStorage, "_swap_data_ptr_") else {}
    optimizer = gradd.AdamW(model.named_parameters(), job=job)
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "gradd-weights" in line]
    assert any(int(a, 16) <= model[0].weight.data_ptr() < int(b, 16) for a, b in spans)
    for pair in (model, optimizer), (twin, reference):
        train(*pair, [3])
    assert_same(model, twin)
    assert_identical(dict(held), {key: twin.state_dict()[key] for key in held})
    optimizer.close()


def test_closing_before_a_step_leaves_the_model_its_weights():
    job, twin, _ = leave()
    model = network()
    gradd.AdamW(model.named_parameters(), job=job).close()
    assert_same(model, twin)
    assert all(p.untyped_storage().resizable() for p in model.parameters())


def test_parameters_that_cannot_move_or_never_get_a_gradient():
    class Awkward(Run):
        dtype = torch.bfloat16

        def make(self, **options):
            self.model.unused = nn.Parameter(torch.zeros(3)).share_memory_()
            self.model.empty = nn.Parameter(torch.zeros(0, 3))
            self.model[0].weight.share_memory_()
            optimizer = super().make(**options)
            if not optimizer.resumed:
                self.model.unused.data.fill_(7)
            return optimizer

    with pytest.warns(UserWarning, match="is copied in and out"):
        assert_survives(Awkward, (3, "epilogue"))


def test_channels_last_and_tied_weights():
    class Convolving(Run):
        def network(self):
            model = nn.Sequential(nn.Conv2d(3, 3, 2), nn.Conv2d(3, 3, 2), nn.Conv2d(3, 1, 1))
            model[1].weight = model[0].weight
            return model.to(memory_format=torch.channels_last)

        def loss(self, step):
            return self.model(noise((2, 3, 5, 5), step)).square().mean()

    assert_survives(Convolving, (3, "epilogue"))


def test_a_model_that_is_converted_after_its_optimizer_is_made():
    class Converting(Run):
        def make(self, **options):
            optimizer = super().make(**options)
            self.dtype = torch.bfloat16
            self.model.to(self.dtype)
            return optimizer

    assert_survives(Converting, (3, "epilogue"), (5, "epilogue"))


def test_parameters_that_thaw_and_freeze():
    class Thawing(Run):
        def make(self, **options):
            self.model[0].weight.data.copy_(noise((9, 6), 0))
            self.model[0].weight.requires_grad_(False)
            return super().make(**options)

        def loss(self, step):
            self.model[0].weight.requires_grad_(step >= 3)
            self.model[4].weight.requires_grad_(step < 5)
            return super().loss(step)

    assert_survives(Thawing, (1, "epilogue"), (3, "backward"), (6, "epilogue"))


def test_state_whose_option_was_turned_off_is_kept():
    class Pausing(Run):
        rule = "SGD"

        def make(self, **options):
            return gradd.SGD(self.model.named_parameters(), lr=0.1, **options)

        def loss(self, step):
            self.optimizer.param_groups[0]["momentum"] = 0.9 if step in (1, 2, 7) else 0
            return super().loss(step)

    assert_survives(Pausing, (1, "step"), (5, "epilogue"))


def test_a_group_that_was_added_later_is_claimed_before_the_first_step():
    def begin(job):
        params = parameters()
        return params, gradd.AdamW(params[:1], job=job)

    def first_life(job):
        params, optimizer = begin(job)
        drive(optimizer, range(2))
        optimizer.add_param_group({"params": params[1:], "lr": 0.1})
        drive(optimizer, range(2, 4))
        return params, optimizer

    job = new_name()
    first_life(job)
    twins, reference = first_life(None)
    params, optimizer = begin(job)
    with pytest.raises(gradd.InvalidArgumentError, match=r"add_param_group\(\) must give it"):
        drive(optimizer, [4])
    with pytest.raises(gradd.InvalidArgumentError, match=r"lr of group 1 is 0\.2, but was 0\.1"):
        optimizer.add_param_group({"params": params[1:], "lr": 0.2})
    optimizer.add_param_group({"params": params[1:], "lr": 0.1})
    for each in optimizer, reference:
        each.add_param_group({"params": parameters([(2,)])})
        drive(each, range(4, 6))
    assert_same(params, twins)
    assert_same_state(optimizer.state_dict(), reference.state_dict())
    optimizer.close()


def test_a_second_live_trainer_is_refused():
    job = new_name()
    crash(Run, job, (2, "epilogue"))
    run = Run(job)
    with pytest.raises(gradd.TakenError, match="live trainer"):
        Run(job)
    run.optimizer.track()  # the other script has seeded the generators
    assert_identical(run.finish(), Run().finish())
