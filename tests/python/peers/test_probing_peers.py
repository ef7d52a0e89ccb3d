"""The links to peers, as `gradctl probe` reports them."""

from clusters import free_address


def test_a_link_is_measured_once_and_a_peer_that_is_down_says_why(start_lender, start_node):
    lender, absent, own = start_lender(), free_address(), free_address()
    node = start_node(listen=own, peers=[lender.address, own, absent])
    node.await_peer(lender.address)
    report = node.ask("probe")
    up, down = report["peers"]
    assert (up["address"], up["reason"]) == (lender.address, "")
    assert min(up["latency_us"], up["bytes_per_s"]) > 0
    assert (down["address"], down["latency_us"], down["bytes_per_s"]) == (absent, 0, 0)
    assert "nothing listens there" in down["reason"]
    [level] = [it for it in report["levels"] if it["kind"] == "peer" and it["free_bytes"]]
    assert level["free_bytes"] == 100 << 20
    assert level["read_bytes_per_s"] == level["write_bytes_per_s"] == up["bytes_per_s"]
    assert node.ask("probe")["peers"][0] == up
    assert f"{absent}: it is down" in node.gradctl("probe").stdout

    lender.kill()
    node.await_peer(lender.address, "down")
    report = node.ask("probe")
    assert report["peers"][0]["bytes_per_s"] == 0
    assert "it is down" in report["peers"][0]["reason"]
    assert not any(it["free_bytes"] for it in report["levels"] if it["kind"] == "peer")
