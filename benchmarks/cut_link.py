"""Stands between replicas as a link that is cut: it passes on relayed pings, and drops hints.

Engines ping one replica, so the others would have no fleet if the pings were dropped too.
Usage: cut_link.py FROM:TO..., where each is a port on loopback.
"""

import sys

import zmq
from rig import HOST

RELAYED_PING = b"moriio-proxy relay 1"


def main() -> None:
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    poller, onward = zmq.Poller(), {}
    for ports in sys.argv[1:]:
        source, target = ports.split(":")
        router = context.socket(zmq.ROUTER)
        router.bind(f"tcp://{HOST}:{source}")
        poller.register(router, zmq.POLLIN)
        onward[router] = context.socket(zmq.DEALER)
        onward[router].connect(f"tcp://{HOST}:{target}")
    while True:
        for router, _ in poller.poll():
            _, *frames = router.recv_multipart()
            if frames[0] == RELAYED_PING:
                onward[router].send_multipart(frames)


if __name__ == "__main__":
    main()
