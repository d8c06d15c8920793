# `docker compose up` serves a simulated fleet, with no GPU. Open http://127.0.0.1:10001/ui.
# examples/compose/compose.yaml is for real engines.
services:
  demo:
    build: .
    image: ${MORIIO_IMAGE:-moriio-proxy}
    command: [demo, --host=0.0.0.0, --allow-instance=127.0.0.0/8]
    ports: ["127.0.0.1:10001:10001"]
    read_only: true
    cap_drop: [ALL]
