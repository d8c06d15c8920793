# A DP16 prefill and a DP16 decode in READ mode, each on two nodes of eight GPUs, behind the Helm chart.
# Set the model, the image (vLLM with the moriio-proxy wheel) and what your cluster needs for RDMA.
# These pods use the nodes' network, so the chart's config.allow_instance must cover the nodes, and
# its networkPolicy.engines needs an ipBlock for them.
apiVersion: v1
kind: ConfigMap
metadata:
  name: vllm-scripts
data:
  # Usage: start.sh KV_ROLE MODEL [FLAGS OF VLLM]. With no LWS_ variables, the pod is a whole instance.
  start.sh: |
    set -euo pipefail
    kv_role=$1 node=${LWS_WORKER_INDEX:-0} nodes=${LWS_GROUP_SIZE:-1}
    shift
    cd /run/engine
    # Peers remember a host and handshake port for good, so the leader picks a new port at each
    # start, and tells its workers. The file has the group's name, as DNS can give an old address.
    group=${LWS_LEADER_ADDRESS:-alone}
    if [ "$node" = 0 ]; then
      echo "$VLLM_HOST_IP $((12000 + $(date +%s) % 1000 * 16))" > "$group"
      python3 -m http.server --bind "$VLLM_HOST_IP" 8099 2> /dev/null &
    else
      fetch='import sys, urllib.request as web; print(web.urlopen(sys.argv[1], timeout=5).read().decode())'
      until python3 -c "$fetch" "http://$group:8099/$group" > "$group" 2> /dev/null; do sleep 2; done
    fi
    read -r head handshake_port < "$group"
    echo "$head:8100" > address
    if [ "$node" = 0 ]; then
      # A drain stays on an address, which an earlier pod may have had.
      until moriio-proxy resume "$head:8100"; do sleep 5; done &
      place=(--port 8100)
    else
      place=(--headless --data-parallel-start-rank $((node * RANKS_A_NODE)))
    fi
    exec vllm serve "$@" "${place[@]}" --data-parallel-address "$head" --data-parallel-rpc-port 8098 \
      --data-parallel-size $((nodes * RANKS_A_NODE)) --data-parallel-size-local "$RANKS_A_NODE" \
      --kv-transfer-config '{"kv_connector": "MoRIIOConnector", "kv_role": "'"$kv_role"'",
        "kv_connector_extra_config": {"proxy_ip": "moriio-proxy-discovery", "proxy_ping_port": 36367,
          "read_mode": true, "http_port": 8100, "handshake_port": '"$handshake_port"', "notify_port": 61005}}'
  # Every pod is ready once the instance is.
  ready.sh: |
    python3 -c 'import sys, urllib.request as web; web.urlopen(sys.argv[1])' "http://$(cat /run/engine/address)/health"
  # vLLM aborts its requests at SIGTERM, and an instance dies with any node. So every pod waits for the drain.
  stop.sh: |
    moriio-proxy drain --force "$(cat /run/engine/address)"
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: vllm-prefill
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    # DP ranks step together, so no node can restart alone.
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      metadata:
        labels: {moriio-proxy/engine: "true"}
      spec:
        # For RDMA. Without this dnsPolicy, such a pod cannot resolve a Service.
        hostNetwork: true
        dnsPolicy: ClusterFirstWithHostNet
        # A drain waits up to 600 s.
        terminationGracePeriodSeconds: 660
        # Service variables would start with MORIIO_PROXY_ or VLLM_, as settings do.
        enableServiceLinks: false
        containers:
          - name: vllm
            image: registry.example/vllm-rocm-with-moriio-proxy
            command: [bash, /scripts/start.sh, kv_producer, deepseek-ai/DeepSeek-V3, --enable-expert-parallel]
            env:
              - {name: RANKS_A_NODE, value: "8"}
              - {name: VLLM_HOST_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              - {name: MORIIO_PROXY_URL, value: "http://moriio-proxy-discovery:10001"}
              - {name: MORIIO_PROXY_ADMIN_KEY_FILE, value: /keys/admin-key}
            resources:
              limits: {amd.com/gpu: 8}
            readinessProbe:
              exec: {command: [bash, /scripts/ready.sh]}
              timeoutSeconds: 5
            lifecycle:
              preStop:
                exec: {command: [bash, /scripts/stop.sh]}
            volumeMounts:
              - {name: scripts, mountPath: /scripts}
              - {name: keys, mountPath: /keys}
              - {name: run, mountPath: /run/engine}
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - {name: scripts, configMap: {name: vllm-scripts}}
          - {name: keys, secret: {secretName: moriio-proxy-keys, items: [{key: admin-key, path: admin-key}]}}
          - {name: run, emptyDir: {}}
          - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: vllm-decode
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    # DP ranks step together, so no node can restart alone.
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      metadata:
        labels: {moriio-proxy/engine: "true"}
      spec:
        # For RDMA. Without this dnsPolicy, such a pod cannot resolve a Service.
        hostNetwork: true
        dnsPolicy: ClusterFirstWithHostNet
        # A drain waits up to 600 s.
        terminationGracePeriodSeconds: 660
        # Service variables would start with MORIIO_PROXY_ or VLLM_, as settings do.
        enableServiceLinks: false
        containers:
          - name: vllm
            image: registry.example/vllm-rocm-with-moriio-proxy
            command: [bash, /scripts/start.sh, kv_consumer, deepseek-ai/DeepSeek-V3, --enable-expert-parallel]
            env:
              - {name: RANKS_A_NODE, value: "8"}
              - {name: VLLM_HOST_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              - {name: MORIIO_PROXY_URL, value: "http://moriio-proxy-discovery:10001"}
              - {name: MORIIO_PROXY_ADMIN_KEY_FILE, value: /keys/admin-key}
            resources:
              limits: {amd.com/gpu: 8}
            readinessProbe:
              exec: {command: [bash, /scripts/ready.sh]}
              timeoutSeconds: 5
            lifecycle:
              preStop:
                exec: {command: [bash, /scripts/stop.sh]}
            volumeMounts:
              - {name: scripts, mountPath: /scripts}
              - {name: keys, mountPath: /keys}
              - {name: run, mountPath: /run/engine}
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - {name: scripts, configMap: {name: vllm-scripts}}
          - {name: keys, secret: {secretName: moriio-proxy-keys, items: [{key: admin-key, path: admin-key}]}}
          - {name: run, emptyDir: {}}
          - {name: shm, emptyDir: {medium: Memory}}
