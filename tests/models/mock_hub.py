"""The part of the Hub's HTTP interface that downloads use, serving folders from 127.0.0.1."""

import json
import re
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
GATED = "Access to model {} is restricted. You must have access to it and be authenticated to access it. Please log in."


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        name, route, revision, file = match.groups() if match else [None] * 4
        if name not in hub.repositories:
            return self.refuse(401, "RepoNotFound", "Invalid username or password.")
        if revision not in (None, "main", COMMIT):
            return self.refuse(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        root = hub.repositories[name]
        files = {each.relative_to(root).as_posix(): each.read_bytes() for each in root.rglob("*") if each.is_file()}
        if route == "tree":
            tree = [{"type": "file", "path": k, "size": len(v), "oid": sha1(v).hexdigest()} for k, v in files.items()]
            return self.answer(200, json.dumps(tree).encode())
        if route != "resolve":
            return self.answer(200, json.dumps({"id": name, "sha": COMMIT}).encode())
        if name in hub.gated:
            return self.refuse(401, "GatedRepo", GATED.format(name))
        if file not in files:
            return self.refuse(404, "EntryNotFound", "Entry not found")
        if self.command == "GET":
            hub.downloads.append(file)
            if file in hub.stalled:
                return hub.closing.wait()
        self.answer(200, files[file], {"ETag": f'"{sha1(files[file]).hexdigest()}"'})

    do_HEAD = do_GET

    def refuse(self, status, code, message):
        self.answer(status, b"", {"X-Error-Code": code, "X-Error-Message": message, "X-Request-Id": "Root=1-abc"})

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub():
    """Put folders in `repositories`, by id. `downloads` lists the files that were asked for; `stalled` never come."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.repositories, hub.gated, hub.stalled, hub.downloads, hub.closing = {}, set(), set(), [], Event()
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
