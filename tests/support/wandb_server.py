"""A stand-in for W&B's server, on loopback: what the real client needs to create, fill and resume a run."""

import gzip
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

_PROJECT = {"id": "1", "entity": {"id": "1", "name": "lab"}}


@dataclass
class StoredRun:
    fields: dict = field(default_factory=dict)  # as they were last upserted
    rows: list = field(default_factory=list)  # each that came, so that a repeat shows
    summary: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    exit_codes: list = field(default_factory=list)

    def curve(self, name="train/loss"):
        return [(row["_step"], row[name]) for row in self.rows if name in row]

    @property
    def config(self):
        return {key: each["value"] for key, each in json.loads(self.fields["config"]).items()}

    def resume_status(self):
        return {
            "id": self.fields["name"],
            "name": self.fields["name"],
            "summaryMetrics": json.dumps(self.summary),
            "historyLineCount": len(self.rows),
            "historyTail": json.dumps([json.dumps(row) for row in self.rows[-1:]]),
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "logLineCount": 0,
            "config": self.fields["config"],
            "wandbConfig": json.dumps({"t": {}}),
        }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        self.server.received += body
        code, answer = 200, {}
        if self.path == "/graphql":
            code = self.server.query_code
            if code == 200:
                answer = {"data": self.query(**json.loads(body))}
        elif self.path.endswith("/file_stream"):
            code = self.server.stream_code
            if code == 200:
                self.stream(self.server.runs[self.path.split("/")[-2]], json.loads(body))
        elif self.path.startswith("/upload/"):
            name, _, file = unquote(self.path).removeprefix("/upload/").partition("/")
            self.server.runs[name].files[file] = body
        else:
            code = 404
        content = json.dumps(answer).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_PUT = do_GET = do_POST

    def query(self, query, variables=None, **_):
        runs = self.server.runs
        if "RunResumeStatus" in query:
            found = runs.get(variables["name"])
            return {
                "model": {**_PROJECT, "name": variables["project"], "bucket": found and found.resume_status()}
            }
        if "upsertBucket" in query:
            run = runs.setdefault(variables.get("name") or variables["id"], StoredRun())
            run.fields |= {key: value for key, value in variables.items() if value is not None}
            bucket = {key: run.fields.get(key) for key in ("name", "displayName", "config")}
            project = {**_PROJECT, "name": run.fields["project"]}
            return {"upsertBucket": {"bucket": {**bucket, "id": bucket["name"], "project": project}}}
        if "createRunFiles" in query:
            home = f"{self.server.url}/upload/{variables['run']}"
            files = [{"name": name, "uploadUrl": f"{home}/{name}"} for name in variables["files"]]
            return {"createRunFiles": {"runID": variables["run"], "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "1", "entity": "lab", "username": "lab", "flags": "{}"}}

    def stream(self, run, request):
        files = request.get("files") or {}
        if history := files.get("wandb-history.jsonl"):
            run.rows += map(json.loads, history["content"])
        if summary := files.get("wandb-summary.jsonl") or files.get("wandb-summary.json"):
            run.summary = json.loads(summary["content"][-1])
        if request.get("complete"):
            run.exit_codes.append(request["exitcode"])

    def log_message(self, *arguments):
        pass


@contextmanager
def serving():
    """Its `runs` are by id. `stream_code` is the answer to points, and `query_code` to the rest."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.runs, server.received, server.stream_code, server.query_code = {}, bytearray(), 200, 200
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def variables(server, folder):
    """The client is told of no other host, and keeps its files in `folder`."""
    found = {"BASE_URL": server.url, "API_KEY": "k" * 40, "ERROR_REPORTING": "false"}
    found |= {f"{kind}_DIR": str(folder / "client") for kind in ("CONFIG", "CACHE", "DATA")}
    found["X_FILE_STREAM_TRANSMIT_INTERVAL"] = "0.1"
    return {"NETRC": str(folder / "netrc"), **{f"WANDB_{name}": value for name, value in found.items()}}
