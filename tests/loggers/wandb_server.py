"""As much of the wandb service as a run needs, on loopback."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    """`statuses` are the answers to the next uploads of history, and `api_status` to all other calls."""

    def __init__(self, statuses=(), api_status=200, trials=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.statuses, self.api_status, self.rows = list(statuses), api_status, []
        self.trials, self.summaries, self.views = dict(trials or {}), {}, []
        self.environment = {"WANDB_MODE": "online", "WANDB_BASE_URL": self.url, "WANDB_API_KEY": "k" * 40}
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def _next_trial(self):
        if not self.trials:
            return []
        name = next(iter(self.trials))
        settings = {key: {"value": value} for key, value in self.trials.pop(name).items()}
        return [{"type": "run", "run_id": name, "args": settings}]

    def answer(self, path, request):
        if path.endswith("file_stream"):
            lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            if lines and self.statuses:
                return self.statuses.pop(0), {}
            self.rows += map(json.loads, lines)
            for line in request.get("files", {}).get("wandb-summary.json", {}).get("content", []):
                self.summaries[path.split("/")[-2]] = json.loads(line)
            return 200, {}
        query, variables, data = request.get("query", ""), request.get("variables") or {}, {}
        if "UpsertBucket" in query:
            project = {"id": "p", "name": "p", "entity": {"id": "e", "name": "e"}}
            bucket = {"id": "b", "name": variables.get("name"), "displayName": "run", "project": project}
            data = {"upsertBucket": {"bucket": bucket, "inserted": True}}
        elif "CreateRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
            data = {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}
        elif "createAgent" in query:
            data = {"createAgent": {"agent": {"id": "agent"}}}
        elif "agentHeartbeat" in query:
            data = {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(self._next_trial())}}
        elif "upsertView" in query:
            self.views.append(json.loads(variables["spec"]))
            data = {"upsertView": {"view": {"id": "v", "name": variables["name"]}, "inserted": True}}
        elif "viewer" in query:
            data = {"viewer": {"id": "u", "entity": "e", "username": "u", "teams": {"edges": []}}}
        return self.api_status, {"data": data}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        status, reply = self.server.answer(self.path, json.loads(body) if self.command == "POST" else {})
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_PUT = do_POST

    def log_message(self, *arguments):
        pass
