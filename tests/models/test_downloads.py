"""Pulling from a stand-in for the Hub, which limits, fails and breaks off."""

import hashlib
import http.server
import json
import os
import shutil
import ssl
import subprocess
import sys
import threading
import time
from pathlib import PurePath
from types import SimpleNamespace

import pytest
from conftest import cli
from serving import serving

from edge_smcsd import ModelError
from edge_smcsd.models import download, removal, resolve
from edge_smcsd.models.finder import choose_by_tag, on_disk


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.refused() or self.begin(200, self.server.hub.size or len(self.server.hub.data))

    def do_GET(self):
        hub = self.server.hub
        if self.refused():
            return
        if self.path.startswith("/api/"):
            names = ["m-Q8_0.gguf", "m-Q4_0.gguf", *hub.others]
            body = json.dumps({"siblings": [{"rfilename": name} for name in names]}).encode()
            self.begin(200, len(body))
        else:
            hub.ranges.append(start := int(self.headers.get("Range", "bytes=0-")[6:-1]))
            body = (hub.data[::-1] if hub.corrupt else hub.data)[start * hub.resumes :]
            self.begin(206 if hub.resumes and "Range" in self.headers else 200, len(body))
            body = body[: hub.cuts.pop(0)] if hub.cuts else body
        self.wfile.write(body)

    def refused(self):
        if status := self.server.hub.statuses and self.server.hub.statuses.pop(0):
            self.begin(status, 0, {"Retry-After": 0})
        return status

    def begin(self, status, length, headers=()):
        self.send_response(404 if "absent" in self.path else status)
        usual = {"ETag": hashlib.sha256(self.server.hub.data).hexdigest(), "X-Repo-Commit": "0" * 40}
        for name, value in {**usual, "Content-Length": length, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(root, gguf, monkeypatch, request):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if secure := hasattr(request, "param"):
            if not shutil.which("openssl"):
                pytest.skip("it needs openssl")
            key, certificate = root / "key.pem", root / "company.pem"
            command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=proxy -addext subjectAltName=IP:127.0.0.1"
            subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        url = f"http{'s' * secure}://127.0.0.1:{server.server_port}"
        server.hub = SimpleNamespace(
            url=url, data=gguf(script=("pulled",)).read_bytes(), size=None, others=[], ranges=[]
        )
        vars(server.hub).update(cuts=[], statuses=[], corrupt=False, resumes=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", url)
        yield server.hub
        server.shutdown()


@pytest.fixture
def fetch(hub, root, monkeypatch):
    """In this process, noting each pause in place of making it."""

    def run(**more):
        remote = download.RemoteFile(f"{hub.url}/m.gguf", len(hub.data), hashlib.sha256(hub.data).hexdigest(), **more)
        download.download(remote, root / "m.gguf")
        return (root / "m.gguf").read_bytes()

    hub.pauses = []
    monkeypatch.setattr(time, "sleep", hub.pauses.append)
    return run


def test_a_pull_resumes_in_a_later_run_and_never_leaves_half_a_file(root, hub):
    hub.cuts, hub.statuses = [1000], [None] * 4 + [403]
    assert "run it again to resume" in cli("pull", "a/b:Q8_0").stderr
    assert not list(root.rglob("*.gguf"))
    done = cli("run", "-m", "a/b:Q8_0", "x")
    assert (done.stdout, hub.ranges) == ("pulled\n", [0, 1000])
    assert "Downloading a/b:Q8_0 (" in done.stderr


def test_a_flaky_link_is_tried_for_as_long_as_it_gets_further(hub, fetch):
    hub.cuts = [1000, 0, 0, 0] * 5
    assert fetch() == hub.data and hub.pauses == [0, 1, 2, 4] * 5


@pytest.mark.parametrize("resumes", [True, False])
def test_a_link_that_gets_no_further_is_given_up(hub, fetch, resumes):
    hub.cuts, hub.resumes = [1000] + [0 if resumes else 1000] * 4, resumes
    with pytest.raises(ModelError, match="run it again to resume"):
        fetch()
    assert fetch() == hub.data


def test_a_server_that_fails_is_tried_again_after_a_pause(hub, fetch):
    hub.statuses = [408, 429, 500, 503]
    assert fetch() == hub.data and len(hub.pauses) == 4


def test_rate_limits_are_waited_out_at_every_step(hub):
    hub.statuses = [429, None] * 4
    assert cli("pull", "a/b:Q8_0").returncode == 0 and not hub.statuses


@pytest.mark.parametrize("hub", ["with a company's certificate"], indirect=True)
def test_the_systems_certificates_are_trusted_and_no_others(root, hub, monkeypatch):
    """OpenSSL's own store stands for the system's; no variable is left for a client to read."""
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        monkeypatch.delenv(name, raising=False)

    def pull(store):
        program = f"""
import ssl, time
time.sleep = lambda _: None
ssl.get_default_verify_paths = lambda usual=ssl.get_default_verify_paths(): usual._replace(openssl_cafile={store!r})
from edge_smcsd.cli.main import main
main()
"""
        return subprocess.run([sys.executable, "-c", program, "pull", "a/b:Q8_0"], capture_output=True, text=True)

    assert "CERTIFICATE_VERIFY_FAILED" in pull("").stderr.splitlines()[-1]
    assert pull(str(root / "company.pem")).returncode == 0


def test_a_file_too_large_for_http_is_left_to_the_hubs_client_and_verified(root, hub, monkeypatch):
    program = "import edge_smcsd.models.download as d, edge_smcsd.cli.main as m; d.MAX_HTTP_DOWNLOAD_SIZE, d._append = 9, None; m.main()"
    for hub.corrupt, said in ((True, "arrived damaged"), (False, "Downloading")):
        done = subprocess.run([sys.executable, "-c", program, "pull", "a/b:Q8_0"], capture_output=True, text=True)
        assert said in done.stderr and done.returncode == hub.corrupt
    assert [path.name for path in (root / "EDGE_SMCSD_HOME/models/a/b").iterdir()] == ["m-Q8_0.gguf"]


@pytest.mark.parametrize(
    ("arguments", "pulled"), [("run -m a/b:Q4_0 Hi", 1), ("run -m a/b:Q4_0 --wrong", 0), ("list", 0)]
)
def test_a_commands_model_is_fetched_before_llama_cpp_is_there(root, hub, arguments, pulled):
    program = "import runpy, sys; sys.modules['llama_cpp'] = None; runpy.run_module('edge_smcsd.cli.ahead', run_name='__main__')"
    subprocess.run([sys.executable, "-c", program, *arguments.split()], check=True)
    assert len(list(root.rglob("m-Q4_0.gguf"))) == pulled


@pytest.mark.parametrize(
    ("tags", "wanted", "chosen"),
    [
        ("Q8_0 UD-Q4_K_XL", "q4_k_xl", "UD-Q4_K_XL"), ("Q8_0 MXFP4_MOE", "MXFP4_MOE", "MXFP4_MOE"), ("Q8_0 TQ1_0", "TQ1_0", "TQ1_0"),
        ("BF16 fp16-00001-of-00002", "fp16", "fp16-00001-of-00002"), ("UD-Q4_K_M Q4_K_M", "Q4_K_M", "Q4_K_M"), ("BF16", "F16", None),
        ("F16 Q8_0 Q4_K_M", None, "Q4_K_M"), ("F16 Q8_0", None, "Q8_0"), ("F16 Q2_K", None, "F16"),
    ],
)  # fmt: skip
def test_a_tag_is_any_word_of_a_files_name(tags, wanted, chosen):
    files = [PurePath("mtp-m-Q8_0.gguf"), *(PurePath(f"m-{tag}.gguf") for tag in tags.split())]
    assert choose_by_tag(files, wanted) == (chosen and PurePath(f"m-{chosen}.gguf"))


def test_ollamas_spelling_of_a_pair_pulls_that_pair(root, hub):
    (root / "EDGE_SMCSD_HOME").mkdir()
    (root / "EDGE_SMCSD_HOME/models.txt").write_text("mine-8b o/m:Q8_0 none\n")
    assert (
        cli("pull", "mine:8b").stdout.endswith("m-Q8_0.gguf\n")
        and resolve.pair("mine:8b", None, False).target.name == "mine-8b"
    )


def test_a_servers_pull_counts_its_bytes(root, hub, gguf):
    (root / "EDGE_SMCSD_HOME").mkdir()
    (root / "EDGE_SMCSD_HOME/models.txt").write_text("one a/b:Q8_0 none\ntwo a/b:Q4_0 none\n")
    with serving(root, "-m", gguf(), "--allow-pull") as server:
        *_, counted, last = server.ollama.pull("one", stream=True)
        assert (counted.completed, counted.total, last.status) == (len(hub.data), len(hub.data), "success")
        assert cli("pull", "two", "--server", server.url).stdout == "Pulled two.\n"
        assert server.ollama.generate("two", "x").response == "pulled"


def test_a_pull_explains_what_stops_it(root, hub):
    assert "it offers Q4_0, Q8_0" in cli("pull", "a/b:Q2_K").stderr
    assert "the Hub has no a/b/absent.gguf" in cli("pull", "a/b/absent.gguf").stderr
    hub.corrupt = True
    assert "arrived damaged" in cli("pull", "a/b/m.gguf").stderr
    hub.size = 2 * shutil.disk_usage(root).total
    assert "this needs" in cli("pull", "a/b/m.gguf").stderr
    assert len(hub.ranges) == 1 and not list(root.rglob("*.gguf*"))


def test_a_head_on_the_hub_comes_and_goes_with_its_target_and_is_never_taken_for_it(root, hub):
    hub.others = ["imatrix-Q8_0.gguf", "dflash-m-Q4_0.gguf", "MTP/mtp-m-BF16.gguf", "MTP/mtp-m-Q8_0.gguf"]
    assert cli("pull", "a/b:Q8_0").stdout.endswith(f"{os.sep}m-Q8_0.gguf\n")
    assert sorted(model.name for model in on_disk()) == ["a/b:Q8_0", "a/b:mtp-m-Q8_0"]
    assert resolve.pair("a/b", None, download=False)[0].path.name == "m-Q8_0.gguf"
    assert removal.remove("a/b:Q8_0") == ["Removed a/b:Q8_0.", "Removed a/b:mtp-m-Q8_0."]


def test_a_projector_on_the_hub_comes_and_goes_with_its_models(root, hub):
    hub.others = ["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-other-Q8_0.gguf"]
    assert cli("run", "-m", "a/b:Q4_0", "--mmproj", "none", "--kernels", "off", "Hi").stdout == "pulled\n"
    assert not list(root.rglob("mmproj*"))
    assert cli("pull", "a/b:Q8_0").returncode == 0
    assert [path.name for path in root.rglob("mmproj*")] == ["mmproj-F16.gguf"]
    assert removal.remove("a/b:Q8_0") == ["Removed a/b:Q8_0."]
    assert removal.remove("a/b:Q4_0") == ["Removed a/b:Q4_0.", "Removed mmproj-F16.gguf."]
