"""Command lines: those that users type, and those that we tell them to."""

import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

if sys.platform == "win32":
    RUN_SCRIPT = r"scripts\run"
    EDITOR = "notepad"
    CUDA_CHECK = "nvidia-smi"
    VULKAN_DRIVER = "start ms-settings:windowsupdate-optionalupdates"
    VULKAN_SDK = "winget install KhronosGroup.VulkanSDK"

    def split(text: str) -> list[str]:
        """A backslash is part of a path, and escapes nothing."""
        words = shlex.shlex(text, posix=True)
        words.whitespace_split = True
        words.quotes = '"'
        words.escape = words.commenters = ""
        return list(words)

    def unescaped(path: str) -> str:
        return path

    def program(path: str) -> str:
        """PowerShell also wants an & before one in quotes, which cmd refuses."""
        return f'"{path}"' if " " in path else path

    def deleting(folder: Path) -> str:
        return f'cmd /c rmdir /s /q "{folder}"'

    def remarked(command: str, remark: str) -> str:
        """The two shells have no sign for a comment in common."""
        return f"{command}\n  ({remark})"

    def building(pip: str, cmake: Sequence[str], compiler_flags: str) -> str:
        """`compiler_flags` are GCC's, and pip uses MSVC here. No variable is set, since each shell has its own way."""
        return f'{pip} -C "cmake.args={";".join(cmake)}"'

else:
    RUN_SCRIPT = "scripts/run"
    EDITOR = ""  # the usual ones are tried
    CUDA_CHECK = "unset CUDA_VISIBLE_DEVICES; nvidia-smi"
    VULKAN_DRIVER = "sudo apt install mesa-vulkan-drivers; sudo usermod -aG render $USER"
    VULKAN_SDK = "sudo apt install glslc libvulkan-dev spirv-headers mesa-vulkan-drivers"

    def split(text: str) -> list[str]:
        return shlex.split(text)

    def unescaped(path: str) -> str:
        """A terminal puts backslashes into the path of a file that is dropped on it."""
        return re.sub(r"\\(\W)", r"\1", path)

    def program(path: str) -> str:
        return shlex.quote(path)

    def deleting(folder: Path) -> str:
        return f"rm -r {shlex.quote(str(folder))}"

    def remarked(command: str, remark: str) -> str:
        return f"{command}  # {remark}"

    def building(pip: str, cmake: Sequence[str], compiler_flags: str) -> str:
        """A pip command, with the options for CMake and for the compiler."""
        flags = {"CFLAGS": compiler_flags, "CXXFLAGS": compiler_flags} if compiler_flags else {}
        variables = {**flags, "CMAKE_ARGS": " ".join(cmake)}
        return " ".join([*(f'{name}="{value}"' for name, value in variables.items()), pip])
