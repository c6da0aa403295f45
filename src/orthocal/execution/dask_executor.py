"""A Dask client as a `concurrent.futures.Executor` that leaves no result on the cluster."""

import asyncio
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future
from functools import partial
from typing import Any


class DaskExecutor(Executor):
    """Releases each task as soon as its result has been fetched.

    `Client.get_executor()` releases a task only when its future is garbage collected. Until then Dask
    recomputes the task if its worker dies, and an adaptive cluster keeps a worker to store the result.
    """

    def __init__(self, client: Any) -> None:
        self._client = client

    def submit[T](self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        # With pure=True, Dask would merge equal calls and serve a cached failure to a retry.
        task = self._client.submit(function, *args, pure=False, **kwargs)
        future: Future[T] = Future()
        # Releasing the task also cancels it, if the caller cancels the future.
        future.add_done_callback(lambda _: task.release())
        self._client.loop.add_callback(_transfer_result, task, future)
        return future


async def _transfer_result(task: Any, future: Future[Any]) -> None:
    """Runs on the client's event loop, so that a task which is being recomputed delays no other."""
    try:
        complete_future = partial(future.set_result, await task)
    except CancelledError, asyncio.CancelledError:
        future.cancel()
        future.set_running_or_notify_cancel()
        return
    except BaseException as error:
        complete_future = partial(future.set_exception, error)
    task.release()
    if future.set_running_or_notify_cancel():
        # The future's callbacks write to disk. On the event loop they would delay fetching other results,
        # which are lost if their worker dies meanwhile.
        await asyncio.to_thread(complete_future)
