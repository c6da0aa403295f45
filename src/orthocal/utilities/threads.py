"""Limiting the BLAS thread count."""

from typing import Any

from threadpoolctl import threadpool_limits


def limit_blas_threads() -> Any:
    """Return a context manager that limits BLAS to one thread.

    The matrices are small, so threads are slower, and they would make the draws depend on the machine.
    """
    return threadpool_limits(1, "blas")
