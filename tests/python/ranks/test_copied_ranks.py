"""Ranks whose only checkpoints are copies in a peer's RAM."""

from launcher import alone, assert_replicas, evaluate, make, parallel, train

from clusters import Authority, Node, free_address


def test_shards_resume_on_nodes_that_were_all_replaced(launch, stack, tmp_path):
    tls = Authority(tmp_path, "cluster").issue()

    def start(**options):
        node = Node(tls=tls, **options)
        stack.callback(node.stop)
        return node

    keeper = start(listen=free_address(), pooling={"pool_size_mb": 64})
    config = parallel(checkpoint_interval=2) | {"memory": {"parameter_sharding": True}}
    nodes = [start(peers=[keeper.address]) for _ in range(2)]
    ranks = launch(nodes)
    ranks.run(make, job="run", config=config)
    ranks.run(train, 3)
    ranks.run(evaluate, "optimizer._session.checkpoints.finish()")
    first, second = (node.ask("peers")["jobs"][0] for node in nodes)
    assert [(it["rank"], it["world_size"], it["coordinates"]) for it in (first, second)] == [
        (0, 2, True),
        (1, 2, False),
    ]
    assert first["coordinator"] == second["coordinator"]
    for node in nodes:
        node.kill()
    ranks.kill()

    ranks = launch([start(peers=[keeper.address]) for _ in range(2)])
    assert ranks.run(make, job="run", config=config) == [2, 2]
    assert_replicas(ranks.run(train, 4), alone([[0, 1]] * 4))
