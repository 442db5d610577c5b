"""A stand-in for W&B's server on localhost, with the calls that the real client makes.

It appends whatever history it is sent, so a point that is sent twice shows twice.
"""

import gzip
import json
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ksse.runs.wandb_files import history_rows

ENTITY = "tester"


def offline_history(run):
    """The points that `wandb sync` would send for a run's last attempt."""
    [file] = run.glob("wandb/latest-run/*.wandb")
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row.item}
        for row in history_rows(file)
    ]


@dataclass
class StoredRun:
    fields: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)
    exit_code: int | None = None

    @property
    def config(self):
        return {key: item["value"] for key, item in json.loads(self.fields["config"]).items()}


class Refusal(Exception):
    """An HTTP status, and the server's reason."""


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.runs = defaultdict(StoredRun)
        self.files, self.artifacts, self.deleted = {}, [], set()
        self.faults = {}  # by a pattern for the call's name: a Refusal, or "hang"
        self.sweep, self.proposals = None, []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that has given up closes its connections."""

    def answer(self, path, body):
        request = json.loads(body) if path.endswith(("graphql", "file_stream")) else {}
        is_query = "query" in request
        name = re.search(r"(?:query|mutation) (\w+)", request["query"])[1] if is_query else path
        for pattern, fault in list(self.faults.items()):
            if re.search(pattern, name):
                if fault == "hang":
                    self.closing.wait()
                raise fault if isinstance(fault, Refusal) else Refusal(503, "closing")
        if is_query:
            call = getattr(self, name, lambda **_: {})
            return {"data": call(**request.get("variables") or {})}
        if path.endswith("file_stream"):
            self._stream(self.runs[path.split("/")[-2]], request)
        else:
            self.files[path.removeprefix("/upload/")] = body
        return {}

    def _stream(self, run, request):
        lines = {name: chunk["content"] for name, chunk in request.get("files", {}).items()}
        run.history += map(json.loads, lines.get("wandb-history.jsonl", []))
        for line in lines.get("wandb-summary.json", []):
            run.summary = json.loads(line)
        if request.get("complete"):
            run.exit_code = request.get("exitcode", 0)

    def _upload(self, name):
        return {"uploadUrl": f"{self.url}/upload/{name}", "uploadHeaders": []}

    def Viewer(self, **_):
        return {"viewer": {"id": "1", "entity": ENTITY, "username": ENTITY, "teams": {"edges": []}}}

    GetViewer = GetDefaultEntity = Viewer

    def ServerFeaturesQuery(self, **_):
        return {"serverInfo": {"features": []}}

    def RunResumeStatus(self, name, **_):
        if (run := self.runs.get(name)) is None:
            return {"model": {"bucket": None}}
        bucket = {
            "id": name,
            "name": name,
            "summaryMetrics": json.dumps(run.summary),
            "historyLineCount": len(run.history),
            "historyTail": json.dumps([json.dumps(row) for row in run.history[-1:]]),
            "eventsTail": "[]",
            "eventsLineCount": 0,
            "logLineCount": 0,
            "config": run.fields.get("config", "{}"),
            "wandbConfig": '{"t": {"1": 1}}',
        }
        return {"model": {"bucket": bucket}}

    def UpsertBucket(self, **fields):
        name = fields.get("name") or fields["id"]
        if name in self.deleted:
            raise Refusal(409, f"run {name} was previously created and deleted; try a new run name")
        stored = self.runs[name].fields
        stored |= {key: value for key, value in fields.items() if value is not None}
        project = {
            "name": stored.get("project"),
            "entity": {"name": stored.get("entity") or ENTITY},
        }
        bucket = {"id": name, "name": name, "displayName": stored.get("displayName")}
        return {"upsertBucket": {"bucket": bucket | {"project": project}}}

    def CreateRunFiles(self, run, files, **_):
        files = [{"name": name} | self._upload(f"{run}/{name}") for name in files]
        return {"createRunFiles": {"runID": run, "uploadHeaders": [], "files": files}}

    def ArtifactType(self, **_):
        return {"project": None}

    def CreateArtifact(self, input):
        self.artifacts.append(input)
        artifact = {"id": str(len(self.artifacts)), "state": "PENDING", "artifactSequence": {}}
        return {"createArtifact": {"artifact": artifact}}

    def CreateArtifactManifest(self, **_):
        manifest = {"id": "1", "file": {"id": "1"} | self._upload("manifest")}
        return {"createArtifactManifest": {"artifactManifest": manifest}}

    def CreateArtifactFiles(self, input):
        edges = [
            {"node": {"artifact": {"id": file["artifactID"]}} | self._upload(file["name"])}
            for file in input["artifactFiles"]
        ]
        return {"createArtifactFiles": {"files": {"edges": edges}}}

    def SweepWithRuns(self, **_):
        sweep = {"id": "1", "name": "sweep", "config": self.sweep, "runs": {"edges": []}}
        return {"project": {"sweep": sweep}}

    def CreateAgent(self, **_):
        return {"createAgent": {"agent": {"id": "agent"}}}

    def Heartbeat(self, **_):
        commands = []
        if self.proposals:
            arguments = {key: {"value": value} for key, value in self.proposals.pop().items()}
            commands = [{"type": "run", "run_id": "proposed", "args": arguments, "program": None}]
        return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        try:
            status, answer = 200, self.server.answer(self.path, body)
        except Refusal as refusal:
            status, answer = refusal.args[0], {"errors": [{"message": refusal.args[1]}]}
        encoded = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(encoded)))
        self.end_headers()
        self.wfile.write(encoded)

    do_PUT = do_POST

    def log_message(self, *_):
        pass
