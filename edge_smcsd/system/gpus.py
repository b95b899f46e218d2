"""Who made this machine's GPUs. The set-up scripts ask too, so it needs the standard library only."""

import sys
from pathlib import Path

VULKAN_VENDORS = {"0x1002", "0x8086"}  # AMD and Intel, by their PCI numbers

if sys.platform == "win32":
    import re

    from .registry import setting

    _DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"
    _MOST_ADAPTERS = 16

    def _vendors(root: Path) -> set[str]:
        devices = (setting(rf"{_DISPLAY_ADAPTERS}\{i:04}", "MatchingDeviceId") for i in range(_MOST_ADAPTERS))
        return {f"0x{number}" for number in re.findall(r"ven_(\w{4})", " ".join(devices).lower())}

else:

    def _vendors(root: Path) -> set[str]:
        """A software device has no render node, and a container may not see the host's."""
        files = (root / "sys/class/drm" / node.name / "device/vendor" for node in root.glob("dev/dri/renderD*"))
        return {file.read_text("utf-8").strip() for file in files if file.exists()}


def has_vulkan_gpu(root: Path = Path("/")) -> bool:
    return bool(VULKAN_VENDORS & _vendors(root))
