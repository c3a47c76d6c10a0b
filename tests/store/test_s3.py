"""Regions, profiles and claims, on a real MinIO behind a proxy that answers as other stores do."""

import http.client
import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from servers import Minio
from support import need, script

from trainsitter.store.buckets import Folder, open_bucket
from trainsitter.store.shared_store import SharedStore


class Forwarder(BaseHTTPRequestHandler):
    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def forward(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.signatures.append(signature := self.headers.get("Authorization", ""))
        if proxy.region and f"/{proxy.region}/s3/" not in signature:
            return self.answer(proxy.wrong_region_status, [("x-amz-bucket-region", proxy.region)])
        if "If-None-Match" in self.headers and proxy.conditions == "refused":
            return self.answer(501, body=b"<Error><Code>NotImplemented</Code></Error>")
        is_claim = self.command == "PUT" and self.path.endswith("/team/prize")
        fault = proxy.faults.pop() if is_claim and proxy.faults else None
        if fault == "busy" or proxy.is_down:
            return self.answer(503)
        kept = ["x-amz-meta-", "content-md5"] + (["if-none-match"] if proxy.conditions == "honoured" else [])
        headers = {name: value for name, value in self.headers.items() if name.lower().startswith(tuple(kept))}
        request = AWSRequest(self.command, f"http://{proxy.behind}{self.path}", headers, body)
        S3SigV4Auth(Credentials("testkey", "testsecret"), "s3", "us-east-1").add_auth(request)
        connection = http.client.HTTPConnection(proxy.behind)
        connection.request(self.command, self.path, body, dict(request.headers))
        with connection.getresponse() as response:
            answer = response.status, response.getheaders(), response.read()
        connection.close()
        return self.answer(500) if fault == "answer lost" else self.answer(*answer)

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = forward

    def log_message(self, *arguments):
        pass


class Proxy(ThreadingHTTPServer):
    request_queue_size = 64
    region, wrong_region_status, conditions, is_down = None, 301, "honoured", False

    def __init__(self, behind):
        super().__init__(("127.0.0.1", 0), Forwarder)
        self.behind, self.faults, self.signatures = behind, [], []
        self.url = f"http://127.0.0.1:{self.server_port}"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    need("minio")
    server = Minio(tmp_path_factory.mktemp("minio")).start()
    yield server
    server.stop()


@pytest.fixture
def proxy(store, monkeypatch):
    server = Proxy(store.address)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    for name, value in (store.environment | {"AWS_ENDPOINT_URL": server.url}).items():
        monkeypatch.setenv(name, value)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def url():
    return f"s3://bkt/{os.urandom(6).hex()}"


@pytest.mark.slow
@pytest.mark.parametrize("status", [301, 400])
def test_the_buckets_real_region_is_followed(cli, proxy, url, status):
    proxy.region, proxy.wrong_region_status = "eu-north-1", status
    done = cli("run", f"--mirror={url}", "--", "echo", "hello")
    assert "cannot copy" not in done.stderr
    assert cli("logs", url).stdout == "hello\n"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["file", "process"])
def test_keys_region_and_endpoint_come_from_a_profile(cli, proxy, url, monkeypatch, source):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    config = "[profile lab]\nregion = ap-south-1\n"
    if source == "file":
        config += f"endpoint_url = {proxy.url}\n"
        keys = "[lab]\naws_access_key_id = labkey\naws_secret_access_key = labsecret\n"
        Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).write_text(keys)
    else:
        Path("keys.json").write_text(json.dumps({"Version": 1, "AccessKeyId": "labkey", "SecretAccessKey": "secret"}))
        config += "credential_process = cat keys.json\nservices = own\n"
        config += f"[services own]\ns3 =\n  endpoint_url = {proxy.url}\n"
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(config)
    assert cli("run", f"--mirror={url}", "--", "echo", "hello").returncode == 0
    assert cli("logs", url).stdout == "hello\n"
    assert all("=labkey/" in each and "/ap-south-1/" in each for each in proxy.signatures)


@pytest.mark.slow
def test_a_missing_profile_matters_only_without_keys(cli, proxy, url, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "absent")
    cli("run", f"--mirror={url}", "--", "echo", "hello")
    assert cli("logs", url).stdout == "hello\n"
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    done = cli("run", f"--mirror={url}", "--", "true")
    assert done.returncode == 125 and "(absent) could not be found" in done.stderr
    monkeypatch.delenv("AWS_PROFILE")
    done = cli("run", f"--mirror={url}", "--", "true")
    assert done.returncode == 125 and "no credentials" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("conditions", ["honoured", "refused", "ignored"])
def test_a_claim_has_one_winner(proxy, url, conditions):
    proxy.conditions = conditions
    boards = [SharedStore([open_bucket(url), Folder(Path(f"home-{node}"))], "run") for node in range(6)]
    for name in ("first", "second", "third"):
        with ThreadPoolExecutor(len(boards)) as pool:
            won = list(pool.map(SharedStore.claim, boards, [name] * len(boards), range(len(boards))))
        assert won.count(True) == 1
        assert not boards[won.index(True)].claim(name, -1)
        assert {board.get(name, int) for board in boards} == {won.index(True)}
    assert set(open_bucket(url).list("run")) == {"team/first", "team/second", "team/third"}


@pytest.mark.parametrize("conditions", ["honoured", "ignored"])
@pytest.mark.parametrize("fault", ["busy", "answer lost"])
def test_a_retry_decides_after_an_error(proxy, url, conditions, fault):
    proxy.conditions = conditions
    won = []
    for _ in range(2):
        proxy.faults = [fault] * 3
        won.append(SharedStore([open_bucket(url)], "run").claim("prize"))
    assert won == [True, False]


@pytest.mark.slow
def test_the_bid_of_a_dead_claimant_expires(proxy, url, monkeypatch):
    monkeypatch.setattr("trainsitter.store.election.BID_LIFETIME", 4)
    proxy.conditions = "ignored"
    bucket = open_bucket(url)
    bucket.put("run/.claims/bids/team/prize/0", b"")
    assert SharedStore([bucket], "run").claim("prize", 7)
    assert bucket.get("run/team/prize") == b"7"


def test_a_shared_home_decides_for_a_node_that_cannot_reach_the_mirror(proxy, url):
    first, second = (SharedStore([open_bucket(url), Folder(Path("shared"))], "run") for _ in range(2))
    assert first.claim("before")
    proxy.is_down = True
    assert not second.claim("before") and second.claim("during")
    proxy.is_down = False
    assert not first.claim("during")


def test_a_mirror_that_is_the_home_does_not_compete_with_it():
    Path("runs").mkdir()
    Path("link").symlink_to("runs")
    board = SharedStore([Folder(Path("link")), Folder(Path("runs"))], "run")
    assert [board.claim("prize"), board.claim("prize")] == [True, False]


def test_a_claim_on_a_full_disk_still_has_a_winner():
    command = script("""
        import pathlib, resource
        from trainsitter.store.shared_store import SharedStore, Folder
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        board = SharedStore([Folder(pathlib.Path("runs"))], "run")
        print(board.claim("prize"), board.claim("prize"))
    """)
    assert subprocess.check_output(command, text=True) == "True False\n"


@pytest.mark.slow
def test_a_node_that_reaches_no_store_decides_alone(proxy, url):
    proxy.is_down = True
    assert SharedStore([open_bucket(url)], "run").claim("prize")


@pytest.mark.slow
def test_nodes_that_share_only_a_store_without_conditions_send_one_mail(cli, proxy, url, mail):
    proxy.conditions = "refused"
    options = [f"--mirror={url}", "--run-id=both", "--nodes=2", "--notify=me@lab.example"]
    homes = [os.environ | {"TRAINSITTER_HOME": os.path.abspath(f"home-{node}")} for node in range(2)]
    nodes = [cli.start("run", *options, "--", "sh", "-c", "exit 3", env=home) for home in homes]
    assert [node.wait() for node in nodes] == [3, 3]
    assert set(open_bucket(url).list("both/team/seats")) == {"0", "1"}
    assert len(mail.mails) == 1
