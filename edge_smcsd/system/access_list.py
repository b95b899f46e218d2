"""Windows ignores a file's mode. A list says who may use it."""

import ctypes
import functools
import sys
from ctypes import byref, wintypes
from pathlib import Path

assert sys.platform == "win32"

_security = ctypes.WinDLL("advapi32")
_kernel = ctypes.WinDLL("kernel32")
_OWN_TOKEN = wintypes.HANDLE(-4)  # GetCurrentProcessToken(), which is no exported function
_TOKEN_USER = 1
_SDDL_VERSION = 1
_ONLY_THIS_LIST = 0x8000_0004  # DACL_SECURITY_INFORMATION, protected from the parent's


def _this_user() -> str:
    user = (ctypes.c_void_p * 16)()  # a TOKEN_USER, which begins with the address of an identifier, and room for that
    text = wintypes.LPWSTR()
    if not (
        _security.GetTokenInformation(_OWN_TOKEN, _TOKEN_USER, user, ctypes.sizeof(user), byref(wintypes.DWORD()))
        and _security.ConvertSidToStringSidW(ctypes.c_void_p(user[0]), byref(text))
    ):
        raise ctypes.WinError()
    identifier = str(text.value)
    _kernel.LocalFree(text)
    return identifier


@functools.cache
def _descriptor() -> ctypes.c_void_p:
    """Full access for this user and for the system, which whatever is made inside inherits."""
    text = f"D:P(A;OICI;FA;;;{_this_user()})(A;OICI;FA;;;SY)"
    made = ctypes.c_void_p()
    if not _security.ConvertStringSecurityDescriptorToSecurityDescriptorW(text, _SDDL_VERSION, byref(made), None):
        raise ctypes.WinError()
    return made


def keep_to_this_user(path: Path) -> None:
    """A disk that has no such lists, as with FAT, refuses. It would ignore a mode too."""
    _security.SetFileSecurityW(str(path), wintypes.DWORD(_ONLY_THIS_LIST), _descriptor())
