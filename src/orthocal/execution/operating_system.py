"""Everything that differs between Linux, macOS and Windows in starting and stopping programs.

The supervisor imports this module once for every run, so it imports only the standard library.
"""

import contextlib
import errno
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

PLATFORM: str = sys.platform
PR_SET_CHILD_SUBREAPER = 36
# The subprocess module defines this constant only on Windows.
CREATE_NEW_PROCESS_GROUP = 0x200
# Windows does not deliver Ctrl-C during a wait on a lock, so the main thread waits in intervals this long.
POLL_SECONDS = 0.05


def split_command_line(text: str) -> list[str]:
    """Split `text` into arguments and remove their quotes."""
    if PLATFORM != "win32":
        return shlex.split(text)
    # Backslashes and apostrophes are ordinary characters in a Windows path.
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape, lexer.quotes = True, "", "", '"'
    return list(lexer)


def get_creation_flags() -> int:
    """Popen's `creationflags` for a supervisor, the Windows counterpart of `start_new_session`.

    Without a new process group, Ctrl-C would reach the program and be journalled as its failure.
    """
    return CREATE_NEW_PROCESS_GROUP if PLATFORM == "win32" else 0


def stop_supervisor(supervisor: subprocess.Popen[bytes], relays_stdin: bool) -> None:
    """Ask a supervisor to stop its program and to leave the run directory in place."""
    if PLATFORM != "win32":
        supervisor.terminate()
        return
    # On Windows, terminate() would kill the supervisor and leave its program running.
    assert supervisor.stdin is not None
    with contextlib.suppress(OSError, ValueError):
        if not relays_stdin:
            supervisor.stdin.write(b"stop")
        supervisor.stdin.close()


def kill_process_group(group_id: int) -> None:
    """Kill the process group `group_id`, where 0 is the caller's. Windows has no such operation."""
    if PLATFORM != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group_id, signal.SIGKILL)


def describe_exit(status: int) -> str:
    """An exit status in words. The supervisor, like a shell, reports signal n as 128 + n."""
    if PLATFORM == "win32":
        # Microsoft documents crash codes, such as 0xC0000005, in hexadecimal.
        return f"exited with status {f'0x{status:08X}' if status >= 1 << 31 else status}"
    try:
        return f"was killed by {signal.Signals(-status if status < 0 else status - 128).name}"
    except ValueError:
        return f"exited with status {status}"


def encode_exit_status(returncode: int) -> int:
    """Popen's `returncode` as an argument of `os._exit`, which takes a signed 32-bit integer."""
    if returncode < 0:
        return 128 - returncode
    return returncode - (1 << 32) if returncode >= 1 << 31 else returncode


def start_program(argv: Sequence[str], stdin: int) -> subprocess.Popen[bytes]:
    """Start `argv`. As with POSIX `execvp`, a script without a shebang is run by /bin/sh."""
    try:
        return subprocess.Popen(argv, stdin=stdin)
    except OSError as error:
        if error.errno != errno.ENOEXEC or PLATFORM == "win32":
            raise
        return subprocess.Popen(["/bin/sh", *argv], stdin=stdin)


def wait_for_program(program: subprocess.Popen[bytes]) -> None:
    """Wait for `program`, and reap adopted processes too, or a script that polls for one would never end."""
    if PLATFORM == "win32":
        program.wait()
        return
    with contextlib.suppress(ChildProcessError):
        while program.returncode is None:
            pid, status = os.wait()
            if pid == program.pid:
                program.returncode = os.waitstatus_to_exitcode(status)


def terminate_program(program: subprocess.Popen[bytes]) -> None:
    """Terminate `program` and its descendants. The caller is the supervisor, which handles SIGTERM."""
    if PLATFORM == "win32":
        subprocess.run(["taskkill", "/T", "/F", "/PID", str(program.pid)], capture_output=True)
    else:
        os.killpg(0, signal.SIGTERM)


def adopt_orphans() -> None:
    """On Linux, become the parent of descendants that detach themselves, so that they can be found."""
    if PLATFORM == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants() -> None:
    """On Linux, kill children until none is left. The children of each are reparented to this process."""
    with contextlib.suppress(ChildProcessError, PermissionError):
        while PLATFORM == "linux":
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for pid in _list_children():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                time.sleep(0.002)


def _list_children() -> list[int]:
    child_pids = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as status:
            if int(status.read().rpartition(b")")[2].split()[1]) == os.getpid():
                child_pids.append(int(pid))
    return child_pids
