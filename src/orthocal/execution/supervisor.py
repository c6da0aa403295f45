"""Runs one program and makes sure that nothing it started outlives it, or outlives orthocal.

    python supervisor.py DIRECTORY STDIN PROGRAM [ARGUMENT ...]

A process killed with SIGKILL cannot clean up, so this separate one does. Its standard input is a pipe from
orthocal, which closes however orthocal ends; DIRECTORY, unless empty, is then deleted. STDIN is a file for the
program to read, or "-" to relay that pipe's content. SIGTERM stops the program, and so does any data on a pipe
that is not relayed. The supervisor starts once for every run, so it does not import the orthocal package.
"""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
from typing import IO, TYPE_CHECKING

if TYPE_CHECKING:
    from orthocal.execution import operating_system
else:
    sys.path.append(os.path.dirname(__file__))
    import operating_system

# Time for launchers such as mpirun, srun and docker to forward SIGTERM to processes outside this process tree.
GRACE_SECONDS = 1.0


def relay_chunks(chunks: queue.SimpleQueue[bytes], pipe: IO[bytes]) -> None:
    with contextlib.suppress(OSError):
        while True:
            pipe.write(chunks.get())
            pipe.flush()


def supervise_program(directory: str, stdin: str, *argv: str) -> int:
    """Run `argv` and return its `returncode`, which is negative after a signal."""
    events: queue.SimpleQueue[str] = queue.SimpleQueue()
    chunks: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    signal.signal(signal.SIGTERM, lambda *_: events.put("stopped"))
    operating_system.adopt_orphans()
    try:
        source = subprocess.PIPE if stdin == "-" else os.open(stdin, os.O_RDONLY)
        program = operating_system.start_program(argv, source)
    except OSError as error:
        print(f"could not start {argv[0]}: {error}", file=sys.stderr)
        return 127

    def watch_program() -> None:
        operating_system.wait_for_program(program)
        events.put("finished")

    def watch_orthocal() -> None:
        while chunk := os.read(0, 1 << 16):
            if program.stdin:
                chunks.put(chunk)
            else:
                events.put("stopped")
        events.put("orphaned")

    program_watcher = threading.Thread(target=watch_program, daemon=True)
    program_watcher.start()
    threading.Thread(target=watch_orthocal, daemon=True).start()
    if program.stdin:
        threading.Thread(target=relay_chunks, args=(chunks, program.stdin), daemon=True).start()

    event = events.get()
    if event != "finished":
        operating_system.terminate_program(program)
        program_watcher.join(GRACE_SECONDS)
    returncode = program.returncode if event == "finished" else -signal.SIGTERM
    operating_system.kill_descendants()
    if event == "orphaned":
        import shutil

        shutil.rmtree(directory, ignore_errors=True)
        operating_system.kill_process_group(0)
    return returncode


if __name__ == "__main__":
    os._exit(operating_system.encode_exit_status(supervise_program(*sys.argv[1:])))
