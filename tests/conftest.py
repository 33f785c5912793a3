import gc
import os
from collections import Counter

import pytest
import torch
from harness import compiling
from harness.pool import Ranks

# With more ranks than cores, gloo's thread preempts the one that holds its lock, and then spins. Under this policy,
# which ranks inherit, a thread that wakes preempts nothing: jobs on ranks take a third less time.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
compiling.take_turns()


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="leave out slow tests, and some cases of sampled ones")


def pytest_collection_modifyitems(config, items):
    seen = Counter()

    def stays(item):
        seen[item.function] += 1
        sampled = item.get_closest_marker("sampled")
        return (
            not item.get_closest_marker("slow") and (seen[item.function] - 1) % (sampled.args[0] if sampled else 1) == 0
        )

    if config.getoption("--sample"):
        items[:] = filter(stays, items[:])


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all of torch and transformers


def pytest_unconfigure():
    gc.unfreeze()


@pytest.fixture(scope="session")
def ranks():
    """The suite's one pool of ranks; the docstring of `harness` says how to use it."""
    pool = Ranks()
    yield pool
    pool.close()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a real GPU")
