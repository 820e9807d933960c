"""A hub on loopback, with one data set or one model."""

import json
import threading
from contextlib import contextmanager
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

COMMIT = "c" * 40


@contextmanager
def serve_hub(files, home, prefix="datasets/", xet=False):
    """The test may set `refuse`, which takes a request's method and path, and gives a status and headers or None.

    A model has no `prefix`. Setting `main` moves that branch to a commit which has no files. With `xet`, the files are
    in Xet storage, whose paths start with /v1/ or /xorbs/.
    """
    hub = SimpleNamespace(files=files, refuse=lambda method, path: None, main=COMMIT)

    def through_xet(path, status, headers, body):
        address, digest = hub.env["HF_ENDPOINT"], path.rpartition("/")[2]
        content = {sha256(each).hexdigest(): each for each in files.values()}.get(digest, b"")
        size = len(content).to_bytes(3, "little")
        xorb = b"\0" + size + b"\0" + size + content  # one chunk, not compressed
        if path == "/token":
            return 200, {"X-Xet-Cas-Url": address, "X-Xet-Access-Token": "t", "X-Xet-Token-Expiration": 2**32}, b""
        if path.startswith("/v1/reconstructions/"):
            chunks = {"range": {"start": 0, "end": 1}}
            place = {"url": f"{address}/xorbs/{digest}", "url_range": {"start": 0, "end": len(xorb) - 1}}
            terms = [{"hash": digest, "unpacked_length": len(content), **chunks}]
            plan = {"offset_into_first_range": 0, "terms": terms, "fetch_info": {digest: [chunks | place]}}
            return 200, {}, json.dumps(plan).encode()
        if path.startswith("/xorbs/"):
            return 200, {}, xorb
        return status, headers | {"X-Xet-Hash": headers["ETag"], "X-Xet-Refresh-Route": f"{address}/token"}, body

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            commit = COMMIT if COMMIT in self.path else hub.main
            listing = {"id": "owner/set", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            body = files.get(self.path.removeprefix(f"/{prefix}owner/set/resolve/{COMMIT}/"))
            body = (
                json.dumps(listing).encode() if self.path.startswith(f"/api/{prefix or 'models/'}owner/set") else body
            )
            status, headers = 200 if body else 404, {"ETag": sha256(body or b"").hexdigest(), "X-Repo-Commit": COMMIT}
            if xet:
                status, headers, body = through_xet(self.path, status, headers, body)
            if refusal := hub.refuse(self.command, self.path):
                (status, headers), body = refusal, None
            self.send_response(status)
            for name, value in {"Content-Length": len(body or ""), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        unset = dict.fromkeys(("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_ASSETS_CACHE", "HF_TOKEN", "HF_HUB_DISABLE_XET"))
        hub.env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": home, **unset}
        hub.env["HF_XET_CLIENT_RETRY_MAX_ATTEMPTS"] = "0"
        hub.offline = hub.env | {"HF_HUB_OFFLINE": "1"}
        yield hub
        server.shutdown()
