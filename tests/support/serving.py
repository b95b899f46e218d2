"""The real server, as a child process on loopback."""

import importlib
import re
import subprocess
import time
from contextlib import contextmanager

import anthropic
import httpx
import ollama
import openai
from conftest import COMMAND
from systems import WINDOWS, WINE


class Server:
    def __init__(self, process, url, log):
        self.process, self.url, self.log = process, url, log
        self.http = httpx.Client(base_url=url, timeout=60, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="dummy", max_retries=0)
        # The SDK's own client sets an option of sockets that Wine lacks.
        client = {"http_client": importlib.import_module("httpx2").Client()} if WINE else {}
        self.anthropic = anthropic.Anthropic(base_url=url, api_key="dummy", max_retries=0, **client)
        self.ollama = ollama.Client(url)

    def metric(self, name):
        found = re.search(rf"^{re.escape('edge_smcsd_' + name)} (\S+)", self.http.get("/metrics").text, re.M)
        return float(found[1]) if found else 0


def until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


@contextmanager
def serving(folder, *arguments, env=None):
    log = folder / "server.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            [*COMMAND, "serve", "--port", "0", "--threads", "1", *map(str, arguments)], stderr=file, env=env
        )
    try:
        found = until(lambda: re.search(r"Listening on (\S+)", log.read_text()) or process.poll() is not None)
        assert found is not True, log.read_text()
        yield Server(process, found[1], log)
    finally:
        process.terminate()
        assert process.wait(30) == 0 or WINDOWS  # where that is a kill
    assert "Traceback" not in log.read_text()
