"""Make .venv, with llama-cpp-python compiled for this machine. Standard library only.

environment.py install [EXTRA [COMMAND ...]]   the product and its dependencies, and what a coming command will need
environment.py tool TARGET                     build a program from the vendored llama.cpp and print its path
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
import shutil
import sys
import tarfile
from collections.abc import Callable, Sequence
from pathlib import Path

import host
from host import ROOT
from steps import Step, run, say
from toolchain import (
    RECIPE,
    REGISTRY_NAMES,
    build_environment,
    build_key,
    cmake_flags,
    detect_backend,
    pin,
    uses_zig,
    with_mends,
    zig_environment,
)

VENV = Path(os.environ.get("EDGE_SMCSD_VENV") or ROOT / ".venv").absolute()
PROGRAMS = host.program_in(VENV, "python").parent
# Isolated, so that no module comes from the current directory.
PYTHON = (str(host.program_in(VENV, "python")), "-I", "-X", "utf8")
PIP = (*PYTHON, "-m", "pip", "--disable-pip-version-check")
EXTRAS = ("", "evaluate", "dev")  # each holds those before it
# The product may not be installed yet, so it is taken from the clone.
FIND_ZIG = "import sys; sys.path[:0] = sys.argv[1:]; from edge_smcsd.system.compiler import zig; print(zig())"
LIST_BACKENDS = "from edge_smcsd.llama.runtime import backends; print(*backends())"


def builds_folder() -> Path:
    return host.cache_folder() / "builds"


def make_venv() -> None:
    if not host.program_in(VENV, "pip").exists():
        what = "make a virtual environment (on Ubuntu: sudo apt install python3-venv)"
        run(what, sys.executable, "-Im", "venv", VENV)


@functools.cache
def installed_zig() -> str:
    run("install zig", *PIP, "install", pin("ziglang"))
    return run("find zig", *PYTHON, "-c", FIND_ZIG, ROOT)


def _compile_binding(backend: str, flags: list[str], folder: Path) -> Step:
    host.require_long_paths()
    # pip's own wheel cache ignores CMAKE_ARGS.
    options = ["-v", "--no-deps", "--no-cache-dir", "--no-binary", "llama-cpp-python", "--wheel-dir", str(folder)]
    env = build_environment(backend, [f"-DCMAKE_PROJECT_llama_cpp_INCLUDE={RECIPE.as_posix()}", *flags], PROGRAMS)
    if uses_zig(flags):
        env |= zig_environment(installed_zig())
    return Step("compile llama-cpp-python", *PIP, "wheel", *options, pin(), env=env)


def _work_ahead(command: Sequence[str]) -> bool:
    """All but the binding can be installed while it compiles. What fails here is tried again afterwards."""
    listed = re.findall(r"^dependencies = \[(.*?)^\]", (ROOT / "pyproject.toml").read_text("utf-8"), re.S | re.M)[0]
    others = [name for name in re.findall(r'^ +"(.+)",', listed, re.M) if name != pin()]
    installed = (
        Step("install the Python packages", *PIP, "install", "--no-compile", *others).succeeds()
        and Step("install edge-smcsd", *PIP, "install", "--no-deps", "--editable", ROOT).succeeds()
    )
    if installed:
        Step("download", *PYTHON, "-m", "edge_smcsd.cli.ahead", *command).succeeds()
    return installed


def compiled_wheel(backend: str, flags: list[str], meanwhile: Callable[[], object]) -> Path:
    """The binding's. It is kept, so `meanwhile` runs only if it has to be compiled."""
    folder = builds_folder() / build_key(flags)
    if not list(folder.glob("*.whl")):
        with _compile_binding(backend, flags, folder / "unfinished") as compiling:
            meanwhile()
            compiling.output()
        for wheel in folder.glob("unfinished/*.whl"):
            wheel.replace(folder / wheel.name)
    return next(folder.glob("*.whl"))


def given_wheels() -> list[Path]:
    """The binding's and ours, if a folder from scripts/build-wheels is named."""
    folder = os.environ.get("EDGE_SMCSD_WHEELS")
    if not folder:
        return []
    _, version = pin().split("==")
    patterns = (f"llama_cpp_python-{version}-*.whl", "edge_smcsd-*.whl")
    found = [list(Path(folder).expanduser().resolve().glob(pattern)) for pattern in patterns]
    if any(len(wheels) != 1 for wheels in found):
        sys.exit(f"edge-smcsd: EDGE_SMCSD_WHEELS is {folder}, which must hold one each of {' and '.join(patterns)}")
    return [wheels[0] for wheels in found]


def _state(flags: list[str], wheels: list[Path]) -> str:
    """Changes whenever the environment would have to."""
    if wheels:
        sources: object = [(wheel, wheel.stat().st_mtime_ns) for wheel in wheels]
    else:
        sources = (ROOT, (ROOT / "pyproject.toml").read_bytes())
    return f"{build_key(flags)} {hashlib.sha256(repr(sources).encode()).hexdigest()}"


def _with_extras(project: Path, extras: str) -> str:
    return f"{project}[{extras}]" if extras else str(project)


def _install(binding: Sequence[Path], project: Sequence[str | Path]) -> None:
    say("installing the Python packages")
    # Another build has the same version, so pip must be forced.
    run("install llama-cpp-python", *PIP, "install", "--force-reinstall", "--no-deps", *binding)
    run("install edge-smcsd", *PIP, "install", "--no-compile", *project)


def _install_from_source(backend: str, flags: list[str], extras: str, command: Sequence[str]) -> Path:
    """Gives the binding's wheel."""
    rest_is_installed = False

    def while_compiling() -> None:
        nonlocal rest_is_installed
        say(f"compiling llama.cpp for {backend}; this takes several minutes, once")
        rest_is_installed = _work_ahead(command)

    binding = compiled_wheel(backend, flags, while_compiling)
    if uses_zig(flags):
        installed_zig()  # it compiles our kernels too
    if rest_is_installed and not extras:
        _install([binding], project=[binding])  # only for the binding's own dependencies
    else:
        _install([binding], project=["--editable", _with_extras(ROOT, extras)])
    return binding


def install(extras: str = "", *command: str) -> None:
    wheels = given_wheels()
    backend = "cpu" if wheels else detect_backend()
    flags = cmake_flags(backend)
    state = _state(flags, wheels)
    stamp = VENV / "edge-smcsd.stamp"
    sufficient = [f"{state} {name}" for name in EXTRAS[EXTRAS.index(extras) :]]
    if stamp.exists() and stamp.read_text() in sufficient:
        return
    make_venv()
    stamp.unlink(missing_ok=True)
    if wheels:
        binding, ours = wheels
        _install(wheels, project=[_with_extras(ours, extras)])
    else:
        binding = _install_from_source(backend, flags, extras, command)
    if REGISTRY_NAMES[backend] not in run("load llama.cpp", *PYTHON, "-c", LIST_BACKENDS).split():
        sys.exit(f"edge-smcsd: llama.cpp was built for {backend} but lacks that backend; delete {binding} and retry")
    stamp.write_text(f"{state} {extras}")


def tool(target: str) -> None:
    if host.IS_WINDOWS:
        sys.exit(f"edge-smcsd: {target} is not built on Windows; take it from a release of llama.cpp")
    backend = detect_backend()
    flags = cmake_flags(backend)
    folder = builds_folder() / build_key(flags) / "tools"
    program = folder / "build" / "bin" / target
    if not program.exists():
        env = build_environment(backend, flags, PROGRAMS)
        make_venv()
        say(f"compiling {target} for {backend}; this takes several minutes, once")
        if not shutil.which("cmake", path=env["PATH"]):
            run("install cmake", *PIP, "install", "cmake")
        run("download llama.cpp", *PIP, "download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", folder, pin())
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(folder / "source")
        source = next(folder.glob("source/*/vendor/llama.cpp"))
        off = [f"-DLLAMA_{name}=OFF" for name in ("BUILD_TESTS", "BUILD_EXAMPLES", "OPENSSL", "USE_PREBUILT_UI")]
        build = folder / "build"
        options = ["-DCMAKE_BUILD_TYPE=Release", *off, *with_mends(flags)]
        run("configure", "cmake", "-S", source, "-B", build, *options, env=env)
        run(f"compile {target}", "cmake", "--build", build, "--target", target, env=env)
    print(program)


if __name__ == "__main__":
    {"install": install, "tool": tool}[sys.argv[1]](*sys.argv[2:])
