import pytest
from support.dynamo import Cluster


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("dynamo"), "--migration-limit", "1")
    yield cluster
    cluster.close()
