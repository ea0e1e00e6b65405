"""Signed URLs, against an HTTP server on loopback."""

import base64
import http.server
import json
import logging
import threading
from types import SimpleNamespace

import fsspec
import pytest

from batchconv._utils.printing import redact_credentials
from batchconv.batch import storage
from tests.batch.support import assert_computes, build_graph, find_free_port, write_files

QUERY = "?scope=a%2Fb/c&sig=hunter2%2B%3D%7E/"


@pytest.fixture
def server(monkeypatch):
    """Serves `routes`, which maps an exact request target to content, a status, or a redirect target."""
    routes = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def send_headers(self):
            route = routes.get(self.path, 403)
            content = route if isinstance(route, bytes) else b""
            self.send_response({bytes: 200, str: 302}.get(type(route), route))
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Retry-After", "0")
            if isinstance(route, str):
                self.send_header("Location", route)
            self.end_headers()
            return content

        def do_HEAD(self):
            self.send_headers()

        def do_GET(self):
            self.wfile.write(self.send_headers())

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as instance:
        threading.Thread(target=instance.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(routes=routes, url=f"http://127.0.0.1:{instance.server_port}")
        instance.shutdown()


def test_a_url_is_sent_without_requoting(run, server, output_directory):
    server.routes[f"/a%3Db%20c.pb{QUERY}"] = build_graph()
    server.routes["/redirect.pb"] = f"/a%3Db%20c.pb{QUERY}"
    models = [{"source": f"{server.url}/a%3Db c.pb{QUERY}", "name": "signed"}, "redirect.pb"]
    server.routes[f"/zoo.yaml{QUERY}"] = json.dumps({"version": 1, "models": models}).encode()
    result = run(f"{server.url}/zoo.yaml{QUERY}", output_directory)
    assert result.statuses == {"signed": "converted", "redirect": "converted"}, result.text
    assert_computes(output_directory / "signed.tflite")


def test_each_status_fails_one_model_with_its_cause(run, server, zoo, output_directory, caplog):
    expected = {401: "HTTP 401 Unauthorized", 403: "HTTP 403 Forbidden", 404: "does not exist", 503: "HTTP 503"}
    server.routes.update({f"/{status}.pb{QUERY}": status for status in expected})
    url = server.url.replace("//", "//user:hunter2@")
    manifest = json.dumps({"version": 1, "models": ["a.pb", *(f"{url}/{status}.pb{QUERY}" for status in expected)]})
    with caplog.at_level(logging.DEBUG):
        result = run(write_files(zoo, {"a.pb": build_graph(), "zoo.yaml": manifest}) / "zoo.yaml", output_directory)
    assert (result.status, result.statuses["a"]) == (1, "converted")
    for status, message in expected.items():
        assert message in result.models[str(status)]["problems"][0]
    assert "retrying" in caplog.text
    text = repr(
        [caplog.text, result.text, [path.read_bytes() for path in output_directory.rglob("*") if path.is_file()]]
    )
    assert "hunter2" not in text
    assert base64.b64encode(b"user:hunter2").decode() not in text


def test_a_refused_connection_is_not_a_missing_file(monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"retries": 0})
    with pytest.raises(OSError, match="onnect") as caught:
        storage.Catalog().get_info(f"http://127.0.0.1:{find_free_port()}/a.pb{QUERY}")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("url='HTTPS://host/a?name=it's&sig=secret'", "url='HTTPS://host/a?***'"),
        ("abfs://container/a.pb?sv=1&sig=secret: denied", "abfs://container/a.pb?***: denied"),
        ("s3://bucket/model?.pb", "s3://bucket/model?.pb"),
    ],
)
def test_queries_are_redacted(text, expected):
    assert redact_credentials(text) == expected
