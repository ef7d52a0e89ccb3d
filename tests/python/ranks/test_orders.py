"""What a node that serves makes of orders that no daemon in good health would send it now."""

import os

import pytest

from clusters import Authority, Node, free_address
from peers.test_peer_service import Code, call, connect, pb, pems

OK, ABORTED, DENIED = (it.value[0] for it in (Code.OK, Code.ABORTED, Code.PERMISSION_DENIED))


@pytest.fixture(scope="module")
def dismiss(tmp_path_factory):
    tls = Authority(tmp_path_factory.mktemp("tls"), "cluster").issue()
    node = Node(listen=free_address(), tls=tls, parameter_server={"max_jobs": 1})

    def send(number, **fields):
        order = pb.Order(protocol=1, patron=bytes(16), number=number, **fields)
        status, answer = call(channel, "/gradd.v1.Peer/Carry", order)
        assert status == Code.OK, answer
        return pb.Outcome.FromString(answer)

    with connect(node.address, *pems(tls, "ca", "key", "cert")) as channel:
        yield send
    node.stop()


def test_an_order_that_arrives_after_a_newer_one_is_not_carried_out(dismiss):
    outcomes = [dismiss(number, uid=os.geteuid()) for number in (20, 10, 20, 30, 20)]
    assert [it.code for it in outcomes] == [OK, ABORTED, OK, OK, ABORTED]
    assert "superseded" in outcomes[1].message


def test_no_order_is_taken_for_another_user(dismiss):
    outcome = dismiss(1, uid=os.geteuid() + 1)
    assert (outcome.code, "serves only user" in outcome.message) == (DENIED, True)
