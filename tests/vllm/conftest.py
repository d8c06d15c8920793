import subprocess

import harness
import pytest

# Long prompts then span several steps, and old releases warm up sooner.
SHORT_STEPS = "--max-num-batched-tokens=128"


def param(item, name):
    return getattr(item, "callspec", None) and item.callspec.params.get(name)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def applies(item):
        return all(
            mark.args[0](harness.minor(param(item, "release")), param(item, "fleet"))
            for mark in item.iter_markers("only")
        )

    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)


def pytest_collection_finish(session):
    """Each fleet is started once, and is damaged only at its end."""

    def order(item):
        mode, destructive = param(item, "fleet"), item.get_closest_marker("destructive")
        return (param(item, "release"), mode is None, mode or "", destructive is not None)

    session.items.sort(key=order)


@pytest.fixture(scope="session", params=harness.RELEASES, autouse=True)
def release(request):
    return request.param


@pytest.fixture(scope="session")
def plain(release, tmp_path_factory):
    """One vLLM with no connector: what the proxy must answer like."""
    state = tmp_path_factory.mktemp(f"{release}-plain", numbered=False)
    flags = ("--prefill", 0, "--decode", 0, "--reference", f"--reference-args={SHORT_STEPS}")
    with harness.engines(state, release, 21400, *flags) as started:
        yield started["reference"][0]


@pytest.fixture(scope="session", params=["read", "write"])
def fleet(release, request, tmp_path_factory):
    mode = request.param
    spare = any(item.get_closest_marker("spare_prefill") for item in request.session.items)
    # To 0.22, a WRITE prefill never returns from a prompt that it has to split.
    hangs = mode == "write" and harness.minor(release) <= 22
    steps = f"--max-num-batched-tokens={harness.CONTEXT}" if hangs else SHORT_STEPS
    flags = ("--prefill", 1 + spare, f"--prefill-args={steps}", f"--decode-args={SHORT_STEPS}")
    state = tmp_path_factory.mktemp(f"{release}-{mode}", numbered=False)
    with harness.fleet(state, release, mode, *flags) as started:
        yield started


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    """A tiny random model, whose text depends on the whole prompt."""
    folder = tmp_path_factory.mktemp("moe")
    subprocess.run([harness.VENV / "bin/python", harness.RIG / "tiny_moe.py", folder], check=True)
    return folder
