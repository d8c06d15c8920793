#!/bin/sh
# Scores a running fleet on gsm8k. Needs: pip install 'lm_eval[api]' transformers
# It generates, so it tests the KV transfer. A log-likelihood task, such as mmlu, does not.
# Usage: MODEL=name [TASKS=gsm8k] [MORIIO_PROXY_URL=http://127.0.0.1:10001] examples/gsm8k.sh
set -eu
url=${MORIIO_PROXY_URL:-http://127.0.0.1:10001}

moriio-proxy verify
lm_eval --model local-completions --tasks "${TASKS:-gsm8k}" --num_fewshot 5 --batch_size 4 "$@" \
    --model_args "model=${MODEL:?},base_url=$url/v1/completions,num_concurrent=30,tokenizer_backend=huggingface,timeout=1800"
