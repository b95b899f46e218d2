"""What a build for Windows needs of Vulkan, made from this machine's SDK. Standard library only."""

import re
import shutil
from pathlib import Path

from steps import run
from toolchain import in_vulkan_sdk


def cross_flags(folder: Path, zig: str) -> list[str]:
    """The headers are copied, since this system's own may lie beside them. The library only lists a driver's names."""
    headers = folder / "include"
    for name in ("vulkan", "vk_video", "spirv"):
        shutil.copytree(in_vulkan_sdk(f"include/{name}"), headers / name, dirs_exist_ok=True)
    functions = re.findall(r"VKAPI_CALL (vk\w+)\(", (headers / "vulkan/vulkan_core.h").read_text("utf-8"))
    exports = folder / "vulkan-1.def"
    exports.write_text("\n".join(["LIBRARY vulkan-1.dll", "EXPORTS", *functions, ""]))
    library = folder / "libvulkan-1.a"
    run("describe Vulkan's library", zig, "dlltool", "-m", "i386:x86-64", "-d", exports, "-l", library)
    return [
        "-DGGML_VULKAN=ON",
        f"-DVulkan_GLSLC_EXECUTABLE={in_vulkan_sdk('bin/glslc')}",
        f"-DVulkan_INCLUDE_DIR={headers}",
        f"-DVulkan_LIBRARY={library}",
        f"-DGGML_VULKAN_SPIRV_INCLUDE_DIR={headers}",
    ]
