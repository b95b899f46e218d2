"""This process's memory and its port, and the processes that it starts."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys

if sys.platform == "win32":
    NEEDED_VARIABLES = ("SYSTEMROOT",)  # without which Python does not start
    # SO_REUSEADDR would let a second server share the port. A port is free at once here anyway.
    LISTENING_OPTION = socket.SO_EXCLUSIVEADDRUSE

    def end_group(leader: "subprocess.Popen[bytes]") -> None:
        """The job that confined.py has made takes the others with it."""
        leader.kill()

    def peak_memory() -> int:
        import psutil

        return int(psutil.Process().memory_info().peak_wset)

    def return_free_memory() -> None:
        """The heap does so by itself."""

else:
    NEEDED_VARIABLES: tuple[str, ...] = ()
    LISTENING_OPTION = socket.SO_REUSEADDR  # or a port would stay taken for a minute after a server has ended

    def end_group(leader: "subprocess.Popen[bytes]") -> None:
        """It was started in a session of its own."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader.pid, signal.SIGKILL)

    def peak_memory() -> int:
        import resource

        unit = 1 if sys.platform == "darwin" else 1024  # bytes
        return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def return_free_memory() -> None:
        """glibc keeps what is freed for the thread that had it, and the next load may run on another."""
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)


def kill_with_descendants(process: "subprocess.Popen[bytes]") -> None:
    """A shell or a script only starts what does the work. On Windows it cannot even hand its place over."""
    import psutil

    if process.returncode is not None:  # its id may be another's by now
        return
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(process.pid)
        for member in (parent, *parent.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                member.kill()
