"""A web server on loopback that counts what it sends, and may fail or ask for a password or a signature."""

import base64
import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

SECRET = "s3cr3t"
SIGNATURE = f"Expires=1&Signature={SECRET}%2F%3D"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        path, _, query = self.path.partition("?")
        path = unquote(path)
        with server.lock:
            server.requests[self.command, path] += 1
        has_password = self.headers["Authorization"] == "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
        is_signed = self.command == "GET" and query == server.signature(path)  # As on S3, the method is signed too.
        if server.is_private and not (has_password or is_signed):
            return self.answer(401)
        if status := server.failure(self.command, path):
            return self.answer(status)
        return self.serve(path, query)

    do_HEAD = do_GET

    def serve(self, path, query):
        file = self.server.folder / path.lstrip("/")
        if file.is_dir():
            links = "".join(f'<a href="{each.name}{"/" * each.is_dir()}">x</a>' for each in file.iterdir())
            return self.answer(200, links.encode(), {"Content-Type": "text/html"})
        if not file.exists():
            return self.answer(404)
        content = file.read_bytes()
        part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        start, stop = (int(part[1]), min(int(part[2]) + 1, len(content))) if part else (0, len(content))
        if not part:
            self.server.sent.append(len(content) if self.command == "GET" else 0)
            return self.answer(200, content)
        if start >= stop:
            return self.answer(416)
        self.server.sent.append(stop - start)
        return self.answer(206, content[start:stop], {"Content-Range": f"bytes {start}-{stop - 1}/{len(content)}"})

    def answer(self, status, content=b"", headers=None):
        self.send_response(status)
        usual = {"Content-Length": len(content), "Content-Type": "application/octet-stream", "ETag": '"same"'}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class HubHandler(Handler):
    """The Hugging Face Hub, with the folder as the data set me/set."""

    def serve(self, path, query):
        folder = self.server.folder
        if file := re.fullmatch(r"/datasets/me/set/resolve/\w+(/.*)", path):
            return super().serve(file[1], query)
        if re.fullmatch(r"/api/datasets/me/set(/revision/\w+)?", path):
            return self.answer(200, b'{"id": "me/set"}')
        tree = re.fullmatch(r"/api/datasets/me/set/tree/\w+/?(.*)", path)
        if not tree or not (folder / tree[1]).is_dir():
            return self.answer(404, headers={"X-Error-Code": "EntryNotFound" if tree else "RepoNotFound"})
        entries = []
        for each in (folder / tree[1]).glob("**/*" if "recursive=true" in query.lower() else "*"):
            kind, content = ("directory", b"") if each.is_dir() else ("file", each.read_bytes())
            name, oid = str(each.relative_to(folder)), hashlib.sha1(content).hexdigest()
            entries.append({"type": kind, "path": name, "size": len(content), "oid": oid})
        return self.answer(200, json.dumps(entries).encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def serving(folder, handler=Handler):
    server = Server(("127.0.0.1", 0), handler)
    server.folder = folder
    server.host = f"127.0.0.1:{server.server_port}"
    server.lock = threading.Lock()
    server.is_private = False
    server.signature = lambda path: SIGNATURE
    server.failure = lambda method, path: None
    server.requests = Counter()
    server.sent = []  # the length of each answer from a file
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
