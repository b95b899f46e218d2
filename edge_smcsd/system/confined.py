"""Run program.py within limits, in this process. It is started by its path, and imports nothing of ours.

Its arguments are the bytes of memory, the seconds of CPU time, the bytes of a file, and a file to make at the end.
"""

import contextlib
import runpy
import sys

if sys.platform == "win32":
    import ctypes
    from ctypes import c_int64, c_size_t, c_uint32, c_void_p

    _EXTENDED_LIMITS = 9
    _JOB_TIME = 0x4
    _JOB_MEMORY = 0x200
    _KILL_ON_CLOSE = 0x2000
    _TICKS = 10**7  # in a second

    class _Limits(ctypes.Structure):
        """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

        _fields_ = (
            ("process_time", c_int64),
            ("job_time", c_int64),
            ("flags", c_uint32),
            ("unused", c_size_t * 12),
            ("job_memory", c_size_t),
            ("peaks", c_size_t * 2),
        )

    def _confine(memory: int, seconds: int, file_size: int) -> None:
        """Whatever the program starts ends with it. Windows has no limit on a file's size."""
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = c_void_p
        job = c_void_p(kernel.CreateJobObjectW(None, None))
        limits = _Limits(job_time=seconds * _TICKS, job_memory=memory, flags=_JOB_TIME | _JOB_MEMORY | _KILL_ON_CLOSE)
        kernel.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
        kernel.AssignProcessToJobObject(job, c_void_p(-1))

else:
    import resource

    def _confine(memory: int, seconds: int, file_size: int) -> None:
        limits = {resource.RLIMIT_AS: memory, resource.RLIMIT_CPU: seconds, resource.RLIMIT_FSIZE: file_size}
        for limit, value in limits.items():
            with contextlib.suppress(ValueError):  # macOS has none on memory
                resource.setrlimit(limit, (value, value))


if __name__ == "__main__":
    *numbers, marker = sys.argv[1:]
    del sys.argv[1:]
    _confine(*map(int, numbers))
    runpy.run_path("program.py")
    open(marker, "wb").close()
