#!/bin/sh
# Measures a running fleet at 8,192 tokens in and 1,024 out. Later arguments beat these.
# Usage: MODEL=name [MORIIO_PROXY_URL=http://127.0.0.1:10001] examples/bench-serve.sh
set -eu

moriio-proxy verify
vllm bench serve --base-url "${MORIIO_PROXY_URL:-http://127.0.0.1:10001}" --model "${MODEL:?}" \
    --dataset-name random --random-input-len 8192 --random-output-len 1024 --ignore-eos \
    --num-prompts 1280 --max-concurrency 128 "$@"
