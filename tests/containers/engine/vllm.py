#!/usr/bin/python3
"""One node of a mock READ engine, on vLLM's command line.

The Rust simulator keeps all engines in one process. Here a decode fetches its "KV" over TCP, from
the host and port that the proxy names, so an answer is right only if that address is.
"""

import argparse
import contextlib
import hashlib
import json
import os
import signal
import socket
import socketserver
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgpack
import zmq

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--kv-transfer-config", type=json.loads)
parser.add_argument("--data-parallel-size", type=int, default=1)
parser.add_argument("--data-parallel-size-local", type=int, default=1)
parser.add_argument("--data-parallel-address")
parser.add_argument("--headless", action="store_true")
ARGS, _ = parser.parse_known_args()
CONFIG = ARGS.kv_transfer_config["kv_connector_extra_config"]
IS_PREFILL = ARGS.kv_transfer_config["kv_role"] == "kv_producer"
HOST = os.environ.get("VLLM_HOST_IP") or socket.gethostbyname(socket.gethostname())
HANDSHAKE, LOCAL = CONFIG["handshake_port"], ARGS.data_parallel_size_local
STARTED = time.time()
# The head also has the other nodes' hosts, each of which tells it once.
NODES, HELD = [HOST], {}


def call(host, port, *words):
    with socket.create_connection((host, port), timeout=5) as peer:
        peer.sendall(f"{' '.join(words)}\n".encode())
        return peer.makefile().read()


class Rank(socketserver.StreamRequestHandler):
    def handle(self):
        port = self.server.server_address[1]
        match self.rfile.readline().decode(errors="replace").split():
            case ["join", host]:
                NODES.append(host)
            case ["put", transfer, kv]:
                HELD[port, transfer] = kv
            case ["get", transfer]:
                self.wfile.write(HELD.pop((port, transfer), "garbage").encode())


class Api(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def do_GET(self):
        pages = {
            "/health": "",
            "/version": {"version": "0.36.0"},
            "/v1/models": {"data": [{"id": "mock", "max_model_len": 32768}]},
            "/metrics": f"process_start_time_seconds {STARTED}\n",
        }
        self.reply(pages.get(self.path, {}), 200 if self.path in pages else 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path != "/v1/completions":
            return self.reply({}, 404)
        params, handoff = body.get("kv_transfer_params") or {}, None
        kv = hashlib.sha256(body["prompt"].encode()).hexdigest()[:8]
        if params.get("do_remote_prefill"):
            port = int(params["remote_handshake_port"]) + params.get("remote_dp_rank", 0)
            try:
                kv = call(params["remote_host"], port, "get", params["transfer_id"])
            except OSError as error:
                return self.reply({"error": {"message": str(error)}}, 500)
        elif params.get("do_remote_decode"):
            rank = int(self.headers.get("X-data-parallel-rank", 0))
            node = NODES[rank // LOCAL]
            call(node, HANDSHAKE + rank % LOCAL, "put", params["transfer_id"], kv)
            handoff = {
                "do_remote_prefill": True, "do_remote_decode": False,
                "transfer_id": params["transfer_id"], "remote_block_ids": [[1]],
                "remote_engine_id": "mock", "remote_host": node, "tp_size": 1,
                "remote_handshake_port": HANDSHAKE, "remote_notify_port": CONFIG["notify_port"],
                "remote_dp_rank": rank, "remote_dp_size": ARGS.data_parallel_size,
                "remote_dp_size_local": LOCAL,
            }  # fmt: skip
        tokens = body["max_tokens"]

        def completion(count, finish_reason):
            choice = {"index": 0, "text": f" {kv}" * count, "finish_reason": finish_reason}
            return {"id": "cmpl-0", "object": "text_completion", "choices": [choice]}

        if not body.get("stream"):
            usage = {"prompt_tokens": len(body["prompt"].split()), "completion_tokens": tokens}
            more = {"usage": usage, "kv_transfer_params": handoff}
            return self.reply(completion(tokens, "length") | more)
        self.reply("", kind="text/event-stream")
        for left in reversed(range(tokens)):
            event = json.dumps(completion(1, None if left else "length"), separators=(",", ":"))
            self.wfile.write(f"data: {event}\n\n".encode())
            time.sleep(0.02)
        self.wfile.write(b"data: [DONE]\n\n")


def serve(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()


def main():
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    socketserver.TCPServer.allow_reuse_address = True
    socketserver.TCPServer.request_queue_size = 128
    for port in range(HANDSHAKE, HANDSHAKE + LOCAL):
        serve(socketserver.ThreadingTCPServer(("", port), Rank))
    print(f"handshake_port {HANDSHAKE}", flush=True)
    if ARGS.headless:
        for _ in range(300):
            with contextlib.suppress(OSError):
                call(ARGS.data_parallel_address, HANDSHAKE, "join", HOST)
                signal.pause()
            time.sleep(0.2)
        raise SystemExit("the head has another handshake_port, or is not there")
    while len(NODES) * LOCAL < ARGS.data_parallel_size:
        time.sleep(0.1)
    serve(ThreadingHTTPServer(("", ARGS.port), Api))
    ping = {
        "type": "P" if IS_PREFILL else "D", "http_address": f"{HOST}:{CONFIG['http_port']}",
        "zmq_address": f"host:{HOST},handshake:{HANDSHAKE},notify:{CONFIG['notify_port']}",
        "dp_size": ARGS.data_parallel_size, "tp_size": 1, "transfer_mode": "READ",
    }  # fmt: skip
    dealer = zmq.Context().socket(zmq.DEALER)
    dealer.connect(f"tcp://{CONFIG['proxy_ip']}:{CONFIG['proxy_ping_port']}")
    while True:
        dealer.send(msgpack.dumps(ping))
        time.sleep(1)


main()
