"""As much of the wandb service as a run needs, on loopback."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    """`statuses` are the answers to the next uploads of history, and `api_status` to all other calls."""

    def __init__(self, statuses=(), api_status=200):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.statuses, self.api_status, self.rows = list(statuses), api_status, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def answer(self, path, request):
        if path.endswith("file_stream"):
            lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            if lines and self.statuses:
                return self.statuses.pop(0), {}
            self.rows += map(json.loads, lines)
            return 200, {}
        query, variables, data = request.get("query", ""), request.get("variables") or {}, {}
        if "UpsertBucket" in query:
            project = {"id": "p", "name": "p", "entity": {"id": "e", "name": "e"}}
            bucket = {"id": "b", "name": variables.get("name"), "displayName": "run", "project": project}
            data = {"upsertBucket": {"bucket": bucket, "inserted": True}}
        elif "CreateRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
            data = {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}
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
