import harness
import pytest


def pytest_collection_finish(session):
    """Each fleet is started once, and is damaged only at its end."""

    def order(item):
        mode = getattr(item, "callspec", None) and item.callspec.params.get("fleet")
        return (mode is None, mode or "", item.get_closest_marker("destructive") is not None)

    session.items.sort(key=order)


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """One vLLM with no connector: what the proxy must answer like."""
    flags = ("--prefill", 0, "--decode", 0, "--reference")
    with harness.engines(tmp_path_factory.mktemp("plain"), 21400, *flags) as started:
        yield started["reference"][0]


@pytest.fixture(scope="session", params=["read", "write"])
def fleet(request, tmp_path_factory):
    spare = any(item.get_closest_marker("destructive") for item in request.session.items)
    state = tmp_path_factory.mktemp(request.param)
    with harness.fleet(state, request.param, "--prefill", 1 + spare) as started:
        yield started
