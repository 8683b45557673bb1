"""A loopback server with the part of the Hugging Face hub's HTTP API that the real client needs."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

TOKEN = "hf_loopback"
REPOSITORY = r"([\w.-]+/[\w.-]+)"


@dataclass
class Repository:
    private: bool
    commits: dict = field(default_factory=lambda: {"0" * 40: {}})
    """The content of each file by name, for each commit in order."""

    def resolve_commit(self, revision=None):
        return list(self.commits)[-1] if revision in (None, "main") else revision

    @property
    def files(self):
        return self.commits[self.resolve_commit()]

    def add_commit(self, files):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = files
        return commit


class HubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.large_files = {}
        self.request_paths = []


class HubHandler(BaseHTTPRequestHandler):
    def handle_request(self):
        path = urlsplit(self.path).path
        self.server.request_paths.append(path)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        routes = {
            "/api/repos/create": self.create_repository,
            "/api/validate-yaml": lambda: self.send_content({}),
            r"/large-files/(\w+)": self.store_large_file,
            rf"/api/models/{REPOSITORY}(?:/revision/(.+))?": self.describe_repository,
            rf"/api/models/{REPOSITORY}/tree/(\w+)": self.list_files,
            rf"/api/models/{REPOSITORY}/preupload/main": self.select_upload_modes,
            rf"/api/models/{REPOSITORY}/commit/main": self.commit_files,
            rf"/{REPOSITORY}\.git/info/lfs/objects/batch": self.list_upload_urls,
            rf"/{REPOSITORY}/resolve/(\w+)/(.+)": self.send_file,
        }
        try:
            for pattern, handler in routes.items():
                if match := re.fullmatch(pattern, path):
                    return handler(*match.groups())
            raise KeyError(path)
        except KeyError:
            return self.send_content({"error": "Not found"}, 404, [("X-Error-Code", "RepoNotFound")])
        except PermissionError:
            return self.send_content({"error": "Invalid credentials"}, 401)

    do_GET = do_HEAD = do_POST = do_PUT = handle_request

    def log_message(self, *_):
        pass

    def send_content(self, content, status=200, headers=()):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in [("Content-Length", len(body)), *headers]:
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def require_token(self):
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise PermissionError

    def get_repository(self, name):
        repository = self.server.repositories[name]
        if repository.private or self.command == "POST":
            self.require_token()
        return repository

    def create_repository(self):
        self.require_token()
        request = json.loads(self.body)
        name = f"{request['organization']}/{request['name']}"
        status = 409 if name in self.server.repositories else 200
        self.server.repositories.setdefault(name, Repository(request.get("visibility") == "private"))
        self.send_content({"url": f"{self.server.url}/{name}"}, status)

    def describe_repository(self, name, revision):
        repository = self.get_repository(name)
        commit = repository.resolve_commit(revision)
        siblings = [{"rfilename": file_name} for file_name in repository.commits[commit]]
        self.send_content({"id": name, "sha": commit, "private": repository.private, "siblings": siblings})

    def list_files(self, name, commit):
        files = self.get_repository(name).commits[commit]
        entries = [
            {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for path, content in files.items()
        ]
        self.send_content(entries)

    def send_file(self, name, revision, path):
        repository = self.get_repository(name)
        commit = repository.resolve_commit(revision)
        content = repository.commits[commit][path]
        headers = [("X-Repo-Commit", commit), ("ETag", hashlib.sha1(content).hexdigest())]
        self.send_content(content, headers=headers)

    def select_upload_modes(self, _name):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        files = [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
        self.send_content({"files": files})

    def list_upload_urls(self, _name):
        objects = json.loads(self.body)["objects"]
        for entry in objects:
            entry["actions"] = {"upload": {"href": f"{self.server.url}/large-files/{entry['oid']}"}}
        self.send_content({"objects": objects})

    def store_large_file(self, checksum):
        self.server.large_files[checksum] = self.body
        self.send_content({})

    def commit_files(self, name):
        repository = self.get_repository(name)
        files = dict(repository.files)
        for operation in map(json.loads, self.body.splitlines()):
            value = operation["value"]
            if operation["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif operation["key"] == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
            elif operation["key"] == "deletedFile":
                del files[value["path"]]
        commit = repository.add_commit(files)
        self.send_content({"commitOid": commit, "commitUrl": f"{self.server.url}/{name}/commit/{commit}"})
