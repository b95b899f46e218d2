"""What the tests must do otherwise on Windows, or cannot do there."""

import ctypes
import os
import shutil
import signal
import stat
import subprocess
import sys

import psutil
import pytest

from edge_smcsd.system import compiler, shell

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")
HOME = "USERPROFILE" if WINDOWS else "HOME"
needs_signals = pytest.mark.skipif(
    WINDOWS, reason="Windows sends no signal to one process; scripts/test-wine types Ctrl-C"
)
needs_a_compiler = pytest.mark.skipif(not compiler.find(), reason="there is no C++ compiler")
needs_folder_links = pytest.mark.skipif(WINDOWS, reason="links need a privilege on Windows")
only_on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it is for Linux")
only_on_windows = pytest.mark.skipif(not WINDOWS, reason="it is for Windows")

# The statuses of a process that ended so.
SEGMENTATION_FAULT = 0xC000_0005 if WINDOWS else -signal.SIGSEGV
ILLEGAL_INSTRUCTION = 0xC000_001D if WINDOWS else -signal.SIGILL
ABORTED = 3 if WINDOWS else -signal.SIGABRT
ENDED_FROM_OUTSIDE = 0xC000_013A if WINDOWS else -signal.SIGKILL


def link(path, target):
    """To a file. On Windows it is a copy, as the Hub's client makes there."""
    (shutil.copyfile if WINDOWS else os.symlink)(target, path)


def python_command(code):
    """For this system's shell. The code has no double quotes."""
    return f'{shell.program(sys.executable)} -c "{code}"'


def python_program(path, code):
    """A file that can be run by its name."""
    script = path.with_suffix(".py") if WINDOWS else path
    script.write_text(f"#!{sys.executable}\n{code}", "utf-8")
    script.chmod(0o755)
    if not WINDOWS:
        return script
    launcher = path.with_suffix(".cmd")
    os.environ["EDGE_SMCSD_TEST_PYTHON"] = sys.executable  # cmd would read its path in an old code page
    launcher.write_text('@"%EDGE_SMCSD_TEST_PYTHON%" "%~dpn0.py" %*\n')
    return launcher


def has_ended(pid):
    """An orphan stays a zombie where nothing clears up after it, as in a container."""
    try:
        return not psutil.pid_exists(pid) or (not WINDOWS and psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


def is_private(path):
    if not WINDOWS:
        return stat.S_IMODE(os.stat(path).st_mode) & 0o077 == 0
    security, descriptor, text = ctypes.WinDLL("advapi32"), ctypes.create_string_buffer(4096), ctypes.c_wchar_p()
    assert security.GetFileSecurityW(str(path), 4, descriptor, len(descriptor), ctypes.byref(ctypes.c_ulong()))
    assert security.ConvertSecurityDescriptorToStringSecurityDescriptorW(descriptor, 1, 4, ctypes.byref(text), None)
    allowed = {entry.rstrip(")").rpartition(";")[2] for entry in text.value.split("(")[1:] if entry.startswith("A;")}
    return len(allowed - {"SY"}) == 1 and not allowed & {"WD", "BU", "AU"}  # everyone, the users, those logged in


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120, **options)
