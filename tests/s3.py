"""A real S3 server for tests: moto's, in a process of its own, and a proxy that makes it misbehave."""

import http.client
import os
import secrets
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

ACCESS_KEY, SECRET_KEY, SESSION_TOKEN = "AKIADUMMYACCESSKEY00", "dummy/secret+key", "dummy-session-token"

# Only the S3 application, since moto's dispatcher searches its folders at every request. It ends with its parent.
_SERVER = """
import logging, sys, threading
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import make_server

logging.getLogger("werkzeug").setLevel(sys.argv[2])
server = make_server(sys.argv[1], 0, create_backend_app("s3"), threaded=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(server.server_port, flush=True)
sys.stdin.read()
"""


@dataclass(frozen=True)
class Server:
    url: str

    @property
    def environment(self):
        """Dummy keys, and nothing that would make a client look anywhere else."""
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_SESSION_TOKEN": SESSION_TOKEN,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_METADATA_ENDPOINT": self.url,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def new_bucket(self):
        name = f"test-{secrets.token_hex(6)}"
        assert _request(self.url, "PUT", f"/{name}", b"", {})[0] == 200
        return f"s3://{name}"


@contextmanager
def serve(host="127.0.0.1", log_level="ERROR"):
    command = [sys.executable, "-c", _SERVER, host, log_level]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Server(f"http://{host}:{int(process.stdout.readline())}")
        finally:
            process.kill()


@pytest.fixture(scope="session")
def s3_server():
    with serve() as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """The URL of an empty bucket, which this process and its children can reach."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server.new_bucket()


@contextmanager
def proxy(server, meddle):
    """Yields its URL. `meddle(method, path, headers)` gives None to pass a request on, (status, body) to answer
    it, or "drop" to pass it on and lose the answer."""

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            verdict = meddle(self.command, self.path, self.headers)
            if isinstance(verdict, tuple):
                status, headers, answer = verdict[0], [("Content-Length", len(verdict[1]))], verdict[1]
            else:
                status, headers, answer = _request(server.url, self.command, self.path, body, self.headers)
            if verdict != "drop":
                self.send_response_only(status)
                for name, value in headers:
                    if name.lower() != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else answer)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    class Listener(ThreadingHTTPServer):
        request_queue_size = 128

    with Listener(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}"
        finally:
            listener.shutdown()


def _request(url, method, path, body, headers):
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    try:
        connection.request(method, path, body, dict(headers))
        response = connection.getresponse()
        return response.status, response.getheaders(), response.read()
    finally:
        connection.close()
