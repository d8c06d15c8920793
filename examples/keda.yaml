# Scales the prefill and the decode engines apart, each by how full it is. Set the Deployments' names,
# the model, Prometheus's address and the most replicas that you have GPUs for.
# docs/deploying.md#the-engines-pods has what the engines' pods need, to be drained first.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm-prefill
spec:
  scaleTargetRef:
    name: vllm-prefill
  # With no engine of a role there is no figure to scale up by.
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A queue grows until the new engines have loaded, and would ask for ever more of them.
        # Make the period as long as an engine takes to start.
        scaleUp:
          stabilizationWindowSeconds: 60
          policies:
            - {type: Pods, value: 2, periodSeconds: 600}
        # An engine that stops takes its prefix cache with it, and takes minutes to get back.
        scaleDown:
          stabilizationWindowSeconds: 900
          policies:
            - {type: Pods, value: 1, periodSeconds: 600}
  triggers:
    - type: prometheus
      # The figure is already an average over the instances: 4 of them at 1.0 become 5. KEDA's
      # default, AverageValue, would divide it by their number again.
      metricType: Value
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # Each replica of the proxy reports the whole fleet's.
        query: max(moriio_proxy_saturation{model="my-model",role="prefill"})
        threshold: "0.8"
        # With no data, keep the engines. The default takes that for an idle fleet.
        ignoreNullValues: "false"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm-decode
spec:
  scaleTargetRef:
    name: vllm-decode
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          stabilizationWindowSeconds: 60
          policies:
            - {type: Pods, value: 2, periodSeconds: 600}
        scaleDown:
          stabilizationWindowSeconds: 900
          policies:
            - {type: Pods, value: 1, periodSeconds: 600}
  triggers:
    - type: prometheus
      metricType: Value
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        query: max(moriio_proxy_saturation{model="my-model",role="decode"})
        threshold: "0.8"
        ignoreNullValues: "false"
