"""Windows' settings for the whole machine."""

import sys
import winreg

assert sys.platform == "win32"


def setting(key: str, name: str) -> str:
    """Empty if there is none."""
    try:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, key) as opened:
            return str(winreg.QueryValueEx(opened, name)[0]).strip()
    except OSError:
        return ""
