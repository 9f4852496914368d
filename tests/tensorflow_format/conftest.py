import pytest


@pytest.fixture(scope="session")
def tf():
    return pytest.importorskip("tensorflow")


@pytest.fixture
def graph_of(tf):
    """The GraphDef that a function builds in TensorFlow 1's way, with Switch and Merge for control flow."""

    def build(make):
        with tf.Graph().as_default() as graph:
            tf.compat.v1.disable_control_flow_v2()
            try:
                make(tf.compat.v1)
            finally:
                tf.compat.v1.enable_control_flow_v2()
        return graph.as_graph_def()

    return build
