"""The built image, a control plane for each module, and a namespace for each test."""

import pytest

from tests.deploy.cluster import Cluster, Namespace
from tests.deploy.images import built


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    with built("Dockerfile", tmp_path_factory.mktemp("image")) as image:
        yield image


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def namespace(cluster):
    return Namespace(cluster)
