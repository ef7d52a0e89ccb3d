"""The sparse manager and encoded gradients as a client of the protocol meets them."""

import numpy as np
import pytest
import torch
from generated_client import Code, Refused, connect, fill, noise, pb, stubs, tensor

import gradd

COUNT = 600_000
SPARSE = {"sparse": {"enabled": True, "sparsity_threshold": 1}}


def operator(daemon, method, request):
    with connect(daemon.socket) as channel:
        return getattr(stubs.OperatorStub(channel), method)(request, timeout=60)


def payload(values, **options):
    return bytes(gradd.encode(torch.from_numpy(values), **options))


def write_encoded(session, data, offset=0, buffer="gradient"):
    session.call(write=pb.Write(buffer=buffer, offset=offset, data=data, encoded=True))


def process(session, **fields):
    processed = session.call(process=pb.Process(**{"number": session.steps + 1} | fields))
    session.steps = processed.progress.completed_steps
    return processed


@pytest.mark.parametrize("config", [None, SPARSE])
def test_a_payload_gives_the_bits_of_shared_memory(daemon, new_session, config):
    streamed = fill(new_session().open(config=config), COUNT)
    shared = fill(new_session().open(config=config, share=True), COUNT)
    sent = 4 * COUNT
    for step in range(3):
        gradient = np.where(noise(COUNT, 10 + step) > 1, noise(COUNT, step), np.float32(0))
        shared.write(0, "gradient", gradient)
        for start, end in (0, 100_001), (100_001, COUNT):
            write_encoded(streamed, data := payload(gradient[start:end]), 4 * start)
            sent += len(data)
        assert streamed.step() == shared.step()
    assert streamed.contents().items() <= shared.contents().items()
    if config:
        overall = operator(daemon, "GetSparse", pb.SparseRequest(job=streamed.name)).overall
        assert (overall.streamed_bytes, overall.streamed_dense_bytes) == (sent, 16 * COUNT)


def test_any_codec_may_be_written(new_session):
    session = fill(new_session().open(), 10_000)
    encoded = gradd.encode(torch.from_numpy(noise(10_000)), "topk", k=400, values="2bit")
    write_encoded(session, bytes(encoded))
    assert np.array_equal(session.floats(0, "gradient"), encoded.to_dense())


def test_a_bad_payload_changes_nothing(new_session):
    session = fill(new_session().open(config=SPARSE), 100)
    session.step()
    before = session.contents()
    one = np.zeros(100, np.float32)
    one[99] = 1
    good = payload(one, packed=False)
    assert good.count(b"\x63\x00") == 1
    for data, fields, message in [
        (good[:-1], {}, '"w" was not taken'),
        (good[:10], {}, '"w" was not taken'),
        (b"", {}, '"w" was not taken'),
        (good.replace(b"\x63\x00", b"\x64\x00"), {}, '"w" was not taken.*index'),
        (payload(np.zeros(101, np.float32)), {}, "check the shape"),
        (payload(one[:50]), {"offset": 200}, "in order"),
        (good, {"buffer": "residual"}, "only a gradient"),
        (bytes(gradd.encode(torch.zeros(2**26 + 1).bfloat16())), {}, "in pieces"),
    ]:
        with pytest.raises(Refused, match=message):
            write_encoded(session, data, **fields)
    assert session.contents() == before


@pytest.mark.parametrize("share", [False, True])
def test_a_manager_on_its_own(daemon, new_session, share):
    session = new_session().open(rule="none", config={"sparse": {"block_size": 10}}, share=share)
    session.declare(tensor(5, name="other"), tensor(COUNT, name="w"))
    assert set(session.buffers[1]) == {"gradient", "residual", "patterns", "payload"}
    request = pb.ThresholdRequest(job=session.name, parameter="w", threshold=2)
    operator(daemon, "SetThreshold", request)
    session.write(1, "gradient", gradient := noise(COUNT))
    processed = process(session, tensor=1)
    data = session.read(1, "payload")[: processed.size]
    assert not processed.dense
    assert np.array_equal(gradd.Payload(data).to_dense(), np.where(abs(gradient) > 2, gradient, 0))
    assert np.array_equal(session.floats(1, "residual"), np.where(abs(gradient) > 2, 0, gradient))

    assert process(session, number=1, tensor=1) == processed
    [found] = operator(daemon, "GetSparse", pb.SparseRequest(job=session.name, first=1)).parameters
    assert (found.name, found.shape, found.threshold, found.overridden) == ("w", [COUNT], 2, True)
    assert (found.compression.total_updates, found.compression.encoded_bytes) == (1, len(data))

    session.write(1, "gradient", np.zeros(COUNT, np.float32))
    with pytest.raises(Refused, match='6 elements, but "w" has 600000'):
        process(session, tensor=1, blocks=True, shape=[2, 3])
    assert process(session, tensor=1, blocks=True, shape=[600, 1000]).dense


def test_each_kind_of_job_refuses_the_others_requests(new_session):
    with pytest.raises(Refused, match='rule "none"'):
        process(fill(new_session().open(config=SPARSE)))
    with pytest.raises(Refused, match=r"only the sparse settings \(precision.state"):
        new_session().open(rule="none", config={"precision": {"state": "int8"}})
    session = new_session().open(rule="none")
    session.declare(tensor(5))
    for kind, message in [
        ({"step": session.next_step()}, "send Process"),
        ({"checkpoint": pb.Checkpoint(directory="/nowhere")}, "send Process"),
        ({"declare": pb.Declare(gpu="GPU-1")}, "host memory"),
        ({"process": pb.Process(number=1, tensor=1)}, "no tensor 1"),
        ({"process": pb.Process(number=1)}, "only 0 of the 20 bytes"),
        ({"process": pb.Process(number=2)}, "is number 1"),
    ]:
        with pytest.raises(Refused, match=message) as refusal:
            session.call(**kind)
        assert refusal.value.code != Code.ABORTED


def test_a_long_report_comes_in_pages(daemon, new_session):
    session = new_session().open("long", config=SPARSE)
    session.declare(*(tensor(1, name=f"p{i % 4000}") for i in range(5000)))
    page = operator(daemon, "GetSparse", pb.SparseRequest(job="long"))
    assert (len(page.parameters), page.next) == (2048, 2048)
    daemon.ask("threshold", "long", "p7", "3")
    listed = daemon.ask("sparse", "long")["parameters"]
    assert [each["name"] for each in listed] == [f"p{i % 4000}" for i in range(5000)]
    assert [i for i, each in enumerate(listed) if each["threshold"] == 3] == [7, 4007]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["sparse", "plain"], 1, "set sparse.enabled"),
        (["sparse", "absent"], 1, 'no job "absent"'),
        (["threshold", "plain", "w", "1"], 1, "set sparse.enabled"),
        (["threshold", "sifting", "\x1b[2J", "1"], 1, r'no parameter "\x1b[2J"'),
        (["threshold", "sifting", "w", "1e39"], 1, "must be finite"),
        (["threshold", "sifting", "w", "nan"], 2, "is not a threshold"),
        (["threshold", "sifting", "w", "1,5"], 2, "is not a threshold"),
        (["threshold", "sifting", "w", "--", "-1"], 2, "is not a threshold"),
        (["threshold", "sifting", "w"], 2, "takes three arguments"),
    ],
)
def test_gradctl_says_what_is_wrong(daemon, new_session, arguments, status, message):
    fill(new_session().open("plain"))
    fill(new_session().open("sifting", config=SPARSE))
    result = daemon.gradctl(*arguments)
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr


def test_a_parameters_name_stays_text(daemon, new_session):
    new_session().open("odd", config=SPARSE).declare(tensor(1, name="\x1b[2J%n"))
    assert r"\x1b[2J%n " in daemon.gradctl("sparse", "odd").stdout
    assert "\x1b" not in daemon.gradctl("threshold", "odd", "\x1b[2J%n", "1").stdout + daemon.log()
