"""A loopback server that serves a directory as plain files, and through the Hugging Face API."""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "aa665b890915f7a42f8615bee868a9f3447e178f"
REPOSITORY_ENDPOINT = re.compile(
    r"/api/\w+/(?P<repository>[\w.-]+/[\w.-]+)(?:/(?P<endpoint>\S+?)/[^/]+/?(?P<subdirectory>.*))?"
)


class MockHub(ThreadingHTTPServer):
    """Serves the directory `root/owner/name` as the repository `owner/name`, at every revision."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.root = root
        self.url = f"http://localhost:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        """Clear the request logs, and turn off the simulated faults."""
        self.paths = []  # The URL path of each request.
        self.served = []  # The file name and first byte offset of each download.
        self.bytes_sent = 0
        self.created_repositories = []  # The payload of each request to create one.

        self.max_body_bytes = None  # Truncate each response body to this size.
        self.drops_every = None  # Truncate every n-th download to half its length.
        self.supports_ranges = True
        self.accepts_uploads = True


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        path = unquote(url.path)
        self.server.paths.append(path)
        match = REPOSITORY_ENDPOINT.fullmatch(path)
        if path == "/api/repos/create":
            self.create_repository()
        elif path == "/api/validate-yaml":
            self.read_body()
            self.send_json({})
        elif match:
            is_recursive = "recursive=true" in url.query.lower()
            self.handle_repository_request(**match.groupdict(), is_recursive=is_recursive)
        else:
            relative_path = re.sub(r"^/(datasets/)?|resolve/[^/]+/", "", path)
            self.send_file(self.server.root / relative_path)

    do_HEAD = do_GET
    do_POST = do_GET

    def create_repository(self):
        payload = json.loads(self.read_body())
        if not self.server.accepts_uploads:
            self.send_reply(401, {})
            return
        self.server.created_repositories.append(payload)
        repository = f"{payload['organization']}/{payload['name']}"
        (self.server.root / repository).mkdir(parents=True, exist_ok=True)
        self.send_json({"url": f"{self.server.url}/{repository}"})

    def handle_repository_request(self, repository, endpoint, subdirectory, is_recursive):
        directory = self.server.root / repository
        if not (directory / (subdirectory or "")).is_dir():
            error_code = "EntryNotFound" if subdirectory else "RepoNotFound"
            self.send_reply(404, {"X-Error-Code": error_code})
        elif endpoint == "tree":
            paths = (directory / subdirectory).glob("**/*" if is_recursive else "*")
            self.send_json([describe_path(path, directory) for path in paths])
        elif endpoint == "paths-info":
            paths = [directory / name for name in parse_qs(self.read_body().decode())["paths"]]
            self.send_json([describe_path(path, directory) for path in paths if path.exists()])
        elif endpoint == "preupload":
            # In the "regular" mode, the commit request holds each file's content.
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            files = json.loads(self.read_body())["files"]
            self.send_json({"files": [{"path": file["path"]} | mode for file in files]})
        elif endpoint == "commit":
            apply_commit(directory, self.read_body())
            commit_url = f"{self.server.url}/{repository}/commit/{COMMIT}"
            self.send_json({"commitUrl": commit_url, "commitOid": COMMIT})
        else:
            files = [path for path in directory.rglob("*") if path.is_file()]
            siblings = [{"rfilename": str(file.relative_to(directory))} for file in files]
            self.send_json({"id": repository, "sha": COMMIT, "siblings": siblings})

    def send_file(self, path):
        pinned_commit = re.search("[0-9a-f]{40}", self.path)
        headers = {"X-Repo-Commit": pinned_commit[0] if pinned_commit else COMMIT}
        if not path.is_file():
            self.send_reply(404, headers | {"X-Error-Code": "EntryNotFound"})
            return
        file_size = path.stat().st_size
        if "Range" not in self.headers:  # Hashing a large zip for each of its members is slow.
            headers["ETag"] = hashlib.sha1(path.read_bytes()).hexdigest()

        status = 200
        first_offset = 0
        last_offset = file_size - 1
        requested_range = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if requested_range and self.server.supports_ranges:
            status = 206
            first_offset = int(requested_range[1])
            last_offset = min(last_offset, int(requested_range[2] or last_offset))
            if first_offset > last_offset:
                self.send_reply(416, {"Content-Range": f"bytes */{file_size}"})
                return
            headers["Content-Range"] = f"bytes {first_offset}-{last_offset}/{file_size}"

        max_byte_count = None
        if self.command == "GET":
            self.server.served.append((path.name, first_offset))
            if self.server.drops_every and len(self.server.served) % self.server.drops_every == 0:
                max_byte_count = (last_offset - first_offset) // 2
        with path.open("rb") as file:
            file.seek(first_offset)
            body = file.read(last_offset + 1 - first_offset)
        self.send_reply(status, headers, body, max_byte_count)

    def read_body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def send_json(self, content):
        self.send_reply(200, {}, json.dumps(content).encode())

    def send_reply(self, status, headers, body=b"", max_byte_count=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            sent_body = body[:max_byte_count][: self.server.max_body_bytes]
            self.server.bytes_sent += len(sent_body)
            self.wfile.write(sent_body)

    def log_message(self, *_):
        pass


def describe_path(path, repository_directory):
    return {
        "type": "file" if path.is_file() else "directory",
        "path": str(path.relative_to(repository_directory)),
        "size": path.stat().st_size,
        "oid": COMMIT,
    }


def apply_commit(repository_directory, body):
    """Write and delete the files of a commit request, which has one JSON operation per line."""
    for operation in map(json.loads, body.splitlines()):
        if operation["key"] == "file":
            path = repository_directory / operation["value"]["path"]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(base64.b64decode(operation["value"]["content"]))
        elif operation["key"] == "deletedFile":
            (repository_directory / operation["value"]["path"]).unlink()
