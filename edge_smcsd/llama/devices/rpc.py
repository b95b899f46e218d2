"""Workers of llama.cpp's RPC backend, as devices."""

import ctypes
import re
import socket
import sys
from ctypes import c_char_p, c_size_t, c_void_p

from ...errors import InputError, ModelError
from ...system.shell import RUN_SCRIPT
from .. import runtime
from ..child import survives
from ..runtime import function

CONNECT_SECONDS = 5


def _add(endpoint: str) -> list[runtime.Device]:
    address = runtime.offered("RPC", "ggml_backend_rpc_add_server")
    # The worker is not registered with ggml, or it would become a default device of every later model.
    worker = ctypes.CFUNCTYPE(c_void_p, c_char_p)(address)(endpoint.encode())
    count = function("ggml_backend_reg_dev_count", c_size_t, c_void_p)(worker) if worker else 0
    device = function("ggml_backend_reg_dev_get", c_void_p, c_void_p, c_size_t)
    return [runtime.describe_device(device(worker, i)) for i in range(count)]


def _address(endpoint: str) -> tuple[str, int]:
    found = re.fullmatch(r"([\w.-]+):(\d{1,5})", endpoint)
    if not found or not 0 < int(found[2]) < 65536:
        raise InputError(f"rpc takes HOST:PORT, not {endpoint!r}", "rpc")
    return found[1], int(found[2])


def _devices_at(endpoint: str, address: tuple[str, int]) -> list[runtime.Device]:
    try:
        socket.create_connection(address, CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise ModelError(f"cannot reach the RPC worker {endpoint} ({error}); start it with scripts/worker") from None
    # llama.cpp waits for ever on a silent peer and aborts on a confused one, so a child shakes hands first.
    answers = survives(__name__, endpoint, timeout=2 * CONNECT_SECONDS)
    devices = _add(endpoint) if answers else []
    if not devices:
        raise ModelError(f"{endpoint} does not answer as a free RPC worker of this llama.cpp version")
    return devices


def worker_devices(endpoints: list[str]) -> list[runtime.Device]:
    addresses = list(map(_address, endpoints))
    if "RPC" not in runtime.backends():
        raise ModelError(f"this llama.cpp was built without RPC; {RUN_SCRIPT} builds it with -DGGML_RPC=ON")
    return [device for endpoint, address in zip(endpoints, addresses) for device in _devices_at(endpoint, address)]


if __name__ == "__main__":
    sys.exit(0 if _add(sys.argv[1]) else 1)
