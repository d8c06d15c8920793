apiVersion: v2
name: moriio-proxy
description: A proxy for vLLM's disaggregated prefill/decode serving with the MoRIIO KV connector
type: application
version: 0.3.0
appVersion: 0.3.0
