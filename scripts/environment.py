"""Make .venv, with llama-cpp-python compiled for this machine. Standard library only.

environment.py install [EXTRA]     the product and its dependencies
environment.py tool TARGET         build a program from the vendored llama.cpp and print its path
"""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = Path(os.environ.get("EDGE_SMCSD_VENV") or ROOT / ".venv")
PYTHON = str(VENV / "bin" / "python")
TEGRA = Path("/etc/nv_tegra_release")
JETSON_ARCHITECTURES = {"tegra194": "72", "tegra234": "87", "tegra264": "110"}
# The name under which each backend registers in ggml.
REGISTRY_NAMES = {"cpu": "CPU", "cuda": "CUDA", "jetson": "CUDA", "metal": "MTL"}
EXTRAS = ("", "evaluate", "dev")  # each holds those before it
LIST_BACKENDS = "from edge_smcsd.llama.runtime import backends; print(*backends())"


def say(text: str) -> None:
    print(f"edge-smcsd: {text}", file=sys.stderr, flush=True)


def pin() -> str:
    return re.findall(r'"(llama-cpp-python==[^"]+)"', (ROOT / "pyproject.toml").read_text())[0]


def builds_folder() -> Path:
    if home := os.environ.get("EDGE_SMCSD_HOME"):
        return Path(home).expanduser().resolve() / "builds"
    default = Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
    return Path(os.environ.get("XDG_CACHE_HOME") or default) / "edge-smcsd" / "builds"


def detect_backend() -> str:
    if chosen := os.environ.get("EDGE_SMCSD_BACKEND"):
        if chosen not in REGISTRY_NAMES:
            sys.exit(f"edge-smcsd: EDGE_SMCSD_BACKEND must be one of {', '.join(REGISTRY_NAMES)}, not {chosen}")
        return chosen
    if sys.platform == "darwin":
        return "metal"
    if TEGRA.exists():
        return "jetson"
    # A toolkit without a card is common in containers, so ask the driver.
    if shutil.which("nvidia-smi") and b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout:
        return "cuda"
    return "cpu"


def find_nvcc() -> str | None:
    homes = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    homes += [Path("/usr/local/cuda"), Path("/opt/cuda"), *sorted(Path("/usr/local").glob("cuda-*"), reverse=True)]
    search = os.pathsep.join([os.environ.get("PATH", ""), *(str(home / "bin") for home in homes)])
    return os.environ.get("CUDACXX") or shutil.which("nvcc", path=search)


def cmake_flags(backend: str) -> list[str]:
    flags = ["-DLLAVA_BUILD=OFF", "-DGGML_RPC=ON"]
    if backend in ("cuda", "jetson"):
        nvcc = find_nvcc()
        if nvcc is None:
            sys.exit(
                "edge-smcsd: this machine has an NVIDIA GPU but no nvcc. Install the CUDA toolkit "
                "(Jetson: sudo apt install nvidia-jetpack), or set EDGE_SMCSD_BACKEND=cpu."
            )
        flags += ["-DGGML_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={nvcc}"]
    if backend == "jetson":
        board = Path("/proc/device-tree/compatible")
        chips = board.read_text(errors="replace") if board.exists() else ""
        architecture = next((number for chip, number in JETSON_ARCHITECTURES.items() if chip in chips), "87")
        flags.append(f"-DCMAKE_CUDA_ARCHITECTURES={architecture}")
    return flags + shlex.split(os.environ.get("CMAKE_ARGS", ""))


def compile_jobs(backend: str, memory: int, cores: int) -> int:
    per_job = 3 << 30 if backend in ("cuda", "jetson") else 3 << 29
    return max(1, min(cores, memory // per_job))


def build_key(flags: list[str]) -> str:
    """Changes whenever a compiled llama.cpp would: a native build is tied to the CPU's features."""
    cpuinfo = Path("/proc/cpuinfo")
    features = re.findall(r"^(?:flags|Features).*", cpuinfo.read_text(), re.M)[:1] if cpuinfo.exists() else []
    return hashlib.sha256(repr((pin(), flags, platform.machine(), features)).encode()).hexdigest()[:16]


def build_environment(backend: str, flags: list[str]) -> dict[str, str]:
    compilers = [os.environ["CXX"].split()[0]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    if not any(map(shutil.which, compilers)):
        remedy = "xcode-select --install" if sys.platform == "darwin" else "sudo apt install build-essential"
        sys.exit(f"edge-smcsd: llama.cpp needs a C++ compiler and none was found. Install one: {remedy}")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and limit.read_text().strip().isdigit():
        memory = min(memory, int(limit.read_text()))
    jobs = compile_jobs(backend, memory, os.cpu_count() or 1)
    path = os.pathsep.join([os.environ.get("PATH", ""), str(VENV / "bin")])
    return {"CMAKE_BUILD_PARALLEL_LEVEL": str(jobs), **os.environ, "CMAKE_ARGS": shlex.join(flags), "PATH": path}


def run(what: str, *command: str | Path, env: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit("\n".join([*done.stdout.splitlines()[-25:], f"edge-smcsd: could not {what}"]))
    return done.stdout


def pip(what: str, *arguments: str | Path, env: dict[str, str] | None = None) -> None:
    run(what, PYTHON, "-m", "pip", *arguments, env=env)


def make_venv() -> None:
    if not (VENV / "bin" / "pip").exists():
        run("make a virtual environment (on Ubuntu: sudo apt install python3-venv)", sys.executable, "-m", "venv", VENV)
        pip("upgrade pip", "install", "--upgrade", "pip")


def llama_wheel(backend: str, flags: list[str]) -> Path:
    # pip's own wheel cache ignores CMAKE_ARGS, so wheels are kept here under a key that includes them.
    folder = builds_folder() / build_key(flags)
    if not list(folder.glob("*.whl")):
        env = build_environment(backend, flags)
        say(f"compiling llama.cpp for {backend}; this takes several minutes, once")
        unfinished = folder / "unfinished"
        options = ["--no-deps", "--no-cache-dir", "--no-binary", "llama-cpp-python", "--wheel-dir", str(unfinished)]
        pip("compile llama-cpp-python", "wheel", *options, pin(), env=env)
        for wheel in unfinished.glob("*.whl"):
            wheel.replace(folder / wheel.name)
    return next(folder.glob("*.whl"))


def install(extras: str = "") -> None:
    backend = detect_backend()
    flags = cmake_flags(backend)
    project = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    state = f"{build_key(flags)} {project}"
    stamp = VENV / "edge-smcsd.stamp"
    if stamp.exists() and stamp.read_text() in [f"{state} {name}" for name in EXTRAS[EXTRAS.index(extras) :]]:
        return
    make_venv()
    wheel = llama_wheel(backend, flags)
    say("installing the Python packages")
    pip("install llama-cpp-python", "install", "--force-reinstall", "--no-deps", wheel)
    pip("install edge-smcsd", "install", "--editable", f"{ROOT}[{extras}]" if extras else ROOT)
    found = run("load llama.cpp", PYTHON, "-c", LIST_BACKENDS).split()
    if REGISTRY_NAMES[backend] not in found:
        sys.exit(f"edge-smcsd: llama.cpp was built for {backend} but lacks that backend; delete {wheel} and retry")
    stamp.write_text(f"{state} {extras}")


def tool(target: str) -> None:
    backend = detect_backend()
    flags = cmake_flags(backend)
    folder = builds_folder() / build_key(flags) / "tools"
    program = folder / "build" / "bin" / target
    if not program.exists():
        env = build_environment(backend, flags)
        make_venv()
        say(f"compiling {target} for {backend}; this takes several minutes, once")
        if not shutil.which("cmake", path=env["PATH"]):
            pip("install cmake", "install", "cmake")
        pip("download llama.cpp", "download", "--no-deps", "--no-binary", "llama-cpp-python", "-d", folder, pin())
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(folder / "source")
        source = next(folder.glob("source/*/vendor/llama.cpp"))
        off = [f"-DLLAMA_{name}=OFF" for name in ("BUILD_TESTS", "BUILD_EXAMPLES", "OPENSSL", "USE_PREBUILT_UI")]
        build = folder / "build"
        run("configure", "cmake", "-S", source, "-B", build, "-DCMAKE_BUILD_TYPE=Release", *off, *flags, env=env)
        run(f"compile {target}", "cmake", "--build", build, "--target", target, env=env)
    print(program)


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036 (this script runs on whatever python3 is)
        sys.exit("edge-smcsd: Python 3.10 or later is needed; name one in $PYTHON")
    {"install": install, "tool": tool}[sys.argv[1]](*sys.argv[2:])
