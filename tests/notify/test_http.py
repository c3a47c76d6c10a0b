"""Tests webhooks, heartbeats and the mail endpoint against real HTTP servers."""

import base64
import http.server
import json
import socket
import ssl
import subprocess
import threading
from pathlib import Path

import pytest
from harness import wait_until
from notify_support import ME, OOM
from support import script

from trainsitter.notify import http_client
from trainsitter.notify.message import Undelivered


@pytest.mark.slow
def test_a_webhook_and_a_command_get_the_same_json(cli, web):
    cli("run", f"--notify={web.url}", "--notify=command:sh -c 'cat > got.json'", "--", *script(OOM))
    (body,) = web.bodies
    assert body == json.loads(Path("got.json").read_text())
    assert (body["event"], body["run"]["state"], body["verdict"]["cause"]) == ("failure", "failed", "gpu_oom")


def test_mail_through_an_endpoint(cli, web, monkeypatch):
    monkeypatch.setenv("CEREBRAS_NOTIFICATION_ENDPOINT", web.url)
    cli("run", ME, "--", "true")
    assert [(sorted(body), body["mailto"]) for body in web.bodies] == [
        (["body", "mailto", "subject"], ["me@lab.example"])
    ]


@pytest.mark.slow
def test_heartbeats(cli, web):
    run = cli.start(
        "run",
        f"--heartbeat={web.url}/ping/abc",
        "--heartbeat-every=0.1",
        "--",
        "sh",
        "-c",
        "read x; exit 3",
        stdin=subprocess.PIPE,
    )
    wait_until(lambda: len(web.requests) > 2)
    run.communicate("\n")
    paths = [request["path"] for request in web.requests]
    assert (paths[0], set(paths[1:-1]), paths[-1]) == ("/ping/abc/start", {"/ping/abc"}, "/ping/abc/fail")


def test_a_redirect_is_not_followed(web):
    web.answers = [(307, {"Location": f"{web.url}/elsewhere"})]
    with pytest.raises(Undelivered, match="307 Temporary Redirect; use the URL that it redirects to") as failure:
        http_client.request(f"{web.url}/hook", b"{}")
    assert failure.value.permanent and [request["path"] for request in web.requests] == ["/hook"]


def test_a_login_comes_from_the_url_and_never_from_netrc(web, monkeypatch):
    Path("netrc").write_text("default login other password private\n")
    monkeypatch.setenv("NETRC", "netrc")
    http_client.request(web.url)
    http_client.request(web.url.replace("//", "//me:%E2%82%AC%2F@"))
    logins = [request["headers"]["Authorization"] for request in web.requests]
    assert logins == [None, "Basic " + base64.b64encode("me:€/".encode()).decode()]


def test_a_proxy_is_used_except_for_loopback(web, monkeypatch):
    monkeypatch.setenv("http_proxy", web.url)
    monkeypatch.setenv("no_proxy", "")
    http_client.request(f"{web.url}/direct")
    monkeypatch.setattr(http_client, "is_loopback", lambda host: False)
    http_client.request(f"{web.url}/proxied")
    assert [request["path"] for request in web.requests] == ["/direct", f"{web.url}/proxied"]


def test_a_failure_names_its_cause_and_not_the_token(monkeypatch):
    monkeypatch.setattr(http_client, "NETWORK_TIMEOUT", 0.2)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        origin = f"http://127.0.0.1:{server.getsockname()[1]}"
        with pytest.raises(Undelivered, match=f"^cannot reach {origin}…: Connection refused$"):
            http_client.request(f"{origin}/s3cr3t")
        server.listen()
        with pytest.raises(Undelivered, match=f"^cannot reach {origin}…: timed out$"):
            http_client.request(f"{origin}/s3cr3t")


@pytest.mark.slow
def test_https_trusts_ssl_cert_file(monkeypatch):
    subprocess.run(
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test -addext subjectAltName=IP:127.0.0.1",
        shell=True,
        check=True,
        capture_output=True,
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"https://127.0.0.1:{server.server_port}/"
        with pytest.raises(Undelivered, match="certificate verify failed"):
            http_client.request(url)
        monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
        assert http_client.request(url) == 200
        server.shutdown()


def test_checking_a_webhook_loads_no_http_library():
    code = """
        import sys
        from trainsitter import config
        from trainsitter.notify.notifier import check
        check(config.load({"notify": ["https://lab.example/hook"]}))
        print(sorted({"requests", "apprise"} & sys.modules.keys()))
    """
    assert subprocess.check_output(script(code), text=True) == "[]\n"
