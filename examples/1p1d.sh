#!/bin/bash
# One prefill and one decode, at TP4 each, on one node with eight GPUs.
# Usage: MODEL=name HOST_IP=10.0.0.1 [READ_MODE=true] examples/1p1d.sh
set -euo pipefail
: "${MODEL:?}" "${HOST_IP:?the address of this node}"
trap 'kill $(jobs -p)' EXIT

# engine KV_ROLE GPUS HTTP_PORT HANDSHAKE_PORT NOTIFY_PORT
engine() {
    HIP_VISIBLE_DEVICES=$2 VLLM_HOST_IP=$HOST_IP vllm serve "$MODEL" -tp 4 --port "$3" \
        --kv-transfer-config '{
            "kv_connector": "MoRIIOConnector", "kv_role": "'"$1"'",
            "kv_connector_extra_config": {
                "proxy_ip": "'"$HOST_IP"'", "proxy_ping_port": 36367,
                "read_mode": '"${READ_MODE:-false}"',
                "http_port": '"$3"', "handshake_port": '"$4"', "notify_port": '"$5"'}}' &
}

# Each engine's four TP ranks count up from its handshake port.
handshake_port=$("$(dirname "$0")/new-handshake-port.sh")
moriio-proxy --allow-instance "$HOST_IP" &
engine kv_producer 0,1,2,3 8100 "$handshake_port" 61005
engine kv_consumer 4,5,6,7 8200 $((handshake_port + 4)) 62005

for _ in $(seq 360); do
    moriio-proxy status > /dev/null 2>&1 && break
    sleep 5
done
moriio-proxy verify
wait
