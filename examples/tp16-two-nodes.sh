#!/bin/bash
# One node of a TP16 instance that spans two. Run it on all four nodes, and start the proxy with
#   moriio-proxy --config config/multi-node-tp.toml
# It needs a vLLM build whose connector dials several hosts for TP. No release does.
# Usage: MODEL=name PROXY_IP=10.0.0.1 examples/tp16-two-nodes.sh prefill|decode HEAD_IP,SECOND_IP 0|1
# An instance takes a new handshake port at each start, and its two nodes must agree on it. Node 0
# chooses and prints one, to be given to node 1 as HANDSHAKE_PORT. To start both at once, give both
# the same output of examples/new-handshake-port.sh.
set -euo pipefail
: "${MODEL:?}" "${PROXY_IP:?}"
role=$1 hosts=$2 node_rank=$3
IFS=, read -ra nodes <<< "$hosts"

case $role in
    prefill) kv_role=kv_producer port=8100 ;;
    decode) kv_role=kv_consumer port=8200 ;;
    *) echo "the role is prefill or decode" >&2; exit 2 ;;
esac
if [ "$node_rank" = 0 ]; then
    serving=(--port "$port")
    handshake_port=${HANDSHAKE_PORT:-$("$(dirname "$0")/new-handshake-port.sh")}
    echo "Start node 1 with HANDSHAKE_PORT=$handshake_port" >&2
else
    serving=(--headless)
    handshake_port=${HANDSHAKE_PORT:?the one that node 0 printed}
fi

export VLLM_HOST_IP=${nodes[$node_rank]} VLLM_MORIIO_NODE_HOSTS=$hosts
exec vllm serve "$MODEL" -tp 16 --nnodes 2 --node-rank "$node_rank" --master-addr "${nodes[0]}" \
    "${serving[@]}" --kv-transfer-config '{
        "kv_connector": "MoRIIOConnector", "kv_role": "'"$kv_role"'",
        "kv_connector_extra_config": {
            "proxy_ip": "'"$PROXY_IP"'", "proxy_ping_port": 36367,
            "http_port": '"$port"', "handshake_port": '"$handshake_port"', "notify_port": 61005}}'
