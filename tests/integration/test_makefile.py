"""The Makefile's choice of interpreter, from `make --dry-run` with a controlled PATH."""

import shutil
import subprocess
import sys

import pytest

from tests.support.paths import PROJECT_DIRECTORY

ROOT = PROJECT_DIRECTORY
VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")


@pytest.fixture
def project(tmp_path):
    """A checkout that requires this interpreter's version, with a shim that exists but fails."""
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / ".python-version").write_text(VERSION)
    create_link(tmp_path / "shims" / "cat", shutil.which("cat"))
    create_link(tmp_path / "shims" / f"python{VERSION}", shutil.which("false"))
    create_link(tmp_path / "installed" / "python3", sys.executable)
    return tmp_path


def create_link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def plan_demo(project):
    environment = {"PATH": f"{project / 'shims'}:{project / 'installed'}"}
    command = [shutil.which("make"), "--dry-run", "demo"]
    return subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True, timeout=60)


def test_a_failing_shim_is_skipped(project):
    assert f'"{project}/installed/python3" -m venv  .venv' in plan_demo(project).stdout


def test_a_missing_version_gets_a_one_line_error(project):
    (project / ".python-version").write_text("3.99")
    [message] = plan_demo(project).stderr.splitlines()
    assert "Python 3.99 was not found. Install it" in message


@pytest.mark.parametrize("is_valid", [True, False])
def test_only_an_environment_that_fails_the_version_check_is_rebuilt(project, is_valid):
    create_link(project / ".venv/bin/python", shutil.which("true" if is_valid else "false"))
    for name in ("bin/pip", "pyvenv.cfg", ".core"):
        (project / ".venv" / name).touch()
    commands = plan_demo(project).stdout
    assert "falling_ball.py" in commands
    assert ("venv --clear" in commands, "pip install" in commands) == (not is_valid, not is_valid)
