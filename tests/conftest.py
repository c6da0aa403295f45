import compileall
import os
from pathlib import Path

import pytest
from hypothesis import settings

import orthocal

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_sessionstart():
    """Cache the package's bytecode. Under PYTHONDONTWRITEBYTECODE every subprocess would compile it again."""
    compileall.compile_dir(Path(orthocal.__file__).parent, quiet=2)


@pytest.fixture(scope="session")
def data():
    """The directory of real data sets. They are other people's files, so they live outside the repository."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("../shared/data is absent")
    return directory
