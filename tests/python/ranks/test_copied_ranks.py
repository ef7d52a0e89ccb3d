"""Ranks whose only checkpoints are copies in a peer's RAM."""

import signal

from launcher import alone, assert_replicas, evaluate, make, parallel, train

from clusters import Authority, Node, free_address
from daemons import wait_until
from gradd import NotFoundError


def test_shards_resume_on_nodes_that_were_renumbered_and_replaced(launch, stack, tmp_path):
    tls = Authority(tmp_path, "cluster").issue()

    def start(**options):
        node = Node(tls=tls, **options)
        stack.callback(node.stop)
        return node

    keeper = start(listen=free_address(), pooling={"pool_size_mb": 100})
    config = parallel(checkpoint_interval=2) | {"memory": {"parameter_sharding": True}}

    def go_on(nodes, since, until):
        ranks = launch(nodes)
        assert ranks.run(make, job="run", config=config) == [since, since]
        assert_replicas(ranks.run(train, until), alone([[0, 1]] * until))
        ranks.run(evaluate, "optimizer._session.checkpoints.finish()")
        return ranks

    def stop(ranks, nodes):
        ranks.kill()
        wait_until(
            lambda: all(it["state"] == "detached" for node in nodes for it in node.ask("jobs")),
            "the trainers to be missed",
        )

    nodes = [start(peers=[keeper.address]) for _ in range(2)]
    ranks = go_on(nodes, 0, 3)
    first, second = (node.ask("peers")["jobs"][0] for node in nodes)
    assert [(it["rank"], it["world_size"], it["coordinates"]) for it in (first, second)] == [
        (0, 2, True),
        (1, 2, False),
    ]
    assert first["coordinator"] == second["coordinator"]
    stop(ranks, nodes)

    nodes.reverse()  # from here on, each job's copies are those of its new name
    stop(go_on(nodes, 3, 5), nodes)

    nodes.pop().kill()  # the other must give up its job, but not its copies
    nodes.append(start(peers=[keeper.address]))
    stop(go_on(nodes, 4, 7), nodes)

    nodes[1].kill()
    nodes[0].process.send_signal(signal.SIGTERM)  # it alone saves step 7
    assert nodes[0].process.wait(60) == 0
    assert 'step 7 of job "run"' in nodes[0].log()
    assert "is saved in a peer's RAM" in nodes[0].log()
    ranks = go_on([start(peers=[keeper.address]) for _ in range(2)], 6, 12)

    find = "optimizer._session.job.find_checkpoint(None, 0, {})[0].completed_steps"
    assert ranks.run(evaluate, find.format(10)) == [8, 8]  # three are kept
    assert all(isinstance(it, NotFoundError) for it in ranks.outcomes(evaluate, find.format(8)))
