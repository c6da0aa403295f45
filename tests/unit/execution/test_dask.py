"""Runs on a real Dask scheduler leave no task behind. `benchmarks/protocols.py` kills workers."""

import gc
from concurrent.futures import wait

import pytest

from orthocal.execution.dispatcher import to_executor
from orthocal.execution.runner import Runner
from orthocal.simulators.command import Command
from tests.support.simulators import loopback_client, slopes, wait_for


@pytest.fixture(scope="module")
def client():
    with loopback_client(threads=1) as client:
        yield client


@pytest.fixture(autouse=True)
def disable_garbage_collection():
    """A collection would release the tasks by chance."""
    gc.disable()
    yield
    gc.enable()


def test_finished_runs_are_released_while_the_runner_is_open(client):
    scheduler = client.cluster.scheduler
    with Runner(Command(["echo", "{slope}"]), executor=client) as runner:
        assert [run.outputs["y"][0] for run in runner.run({}, slopes(1, 2, 3))] == [1, 2, 3]
        wait_for(lambda: not scheduler.tasks)
        assert scheduler.adaptive_target() == 0


def test_failed_and_cancelled_tasks_are_released(client):
    executor = to_executor(client)
    failed = executor.submit(divmod, 1, 0)
    assert isinstance(failed.exception(60), ZeroDivisionError)
    # No worker has this resource, so the task stays pending.
    pending = executor.submit(abs, 1, resources={"absent": 1})
    wait_for(lambda: any(key.startswith("abs") for key in list(client.cluster.scheduler.tasks)))
    assert pending.cancel()
    assert wait([pending], timeout=60).done == {pending}
    wait_for(lambda: not client.cluster.scheduler.tasks)
