import contextlib

import pytest

from clusters import Authority, Node, free_address


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls"), "cluster")


@pytest.fixture(scope="session")
def tls(authority):
    return authority.issue()


@pytest.fixture
def start_node(tls):
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            node = Node(*arguments, **{"tls": tls} | options)
            stack.callback(node.stop)
            return node

        yield start


@pytest.fixture
def start_lender(start_node):
    def start(pool_size_mb=100, loan_timeout=None, **options):
        pooling = {"pool_size_mb": pool_size_mb, "loan_timeout": loan_timeout}
        return start_node(listen=free_address(), pooling=pooling, **options)

    return start


@pytest.fixture
def start_borrower(start_node):
    def start(*lenders, **options):
        node = start_node(peers=[lender.address for lender in lenders], **options)
        for lender in lenders:
            node.await_peer(lender.address)
        return node

    return start
