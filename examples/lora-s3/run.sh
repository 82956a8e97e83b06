#!/usr/bin/env bash
# Starts an S3 server, two vLLM workers and the router, uploads an adapter, and
# calls it twice. Everything stops when the script ends.
set -euo pipefail

if [ $# -ne 2 ] || [ ! -f "$2/adapter_config.json" ]; then
  echo "usage: $0 MODEL ADAPTER_DIR   (a folder with adapter_config.json and adapter_model.safetensors)" >&2
  exit 2
fi
model=$1 adapter=$2
read -r -a gpus <<<"${GPUS:-0 1}"
read -r -a vllm_flags <<<"${VLLM_FLAGS:---max-lora-rank 64}"
port=${FIRST_PORT:-18080} # this one and the next 12
router=127.0.0.1:$port admin=127.0.0.1:$((port + 1)) s3=127.0.0.1:$((port + 5))

work=$(mktemp -d)
declare -A pids
trap 'kill "${pids[@]}" 2>/dev/null || true; wait; rm -rf "$work"' EXIT

start() { # NAME COMMAND...
  "${@:2}" >"$work/$1.log" 2>&1 &
  pids[$1]=$!
}

await() { # NAME COMMAND...
  local deadline=$((SECONDS + 900))
  until "${@:2}" >/dev/null 2>&1; do
    if ! kill -0 "${pids[$1]}" 2>/dev/null || [ $SECONDS -gt $deadline ]; then
      echo "$1 did not start:" >&2
      tail -n 20 "$work/$1.log" >&2
      exit 1
    fi
    sleep 0.5
  done
}

# These lead the router to the S3 server. With AWS, set only the credentials and the region.
export AWS_ENDPOINT_URL_S3=http://$s3 AWS_REGION=us-east-1 AWS_ACCESS_KEY_ID=example AWS_SECRET_ACCESS_KEY=example
unset AWS_SESSION_TOKEN

s3_put() { # PATH [CURL_FLAG...]
  curl -fsS -X PUT "http://$s3/$1" --aws-sigv4 "aws:amz:$AWS_REGION:s3" --user "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY" \
    -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "${@:2}"
}

echo "== Starting an S3 server and two workers"
start s3 weed server -s3 -dir="$work" -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false \
  -master.volumeSizeLimitMB=1024 -volume.max=32 -s3.port.iceberg=0 \
  -s3.port=$((port + 5)) -s3.port.grpc=$((port + 6)) -master.port=$((port + 7)) -master.port.grpc=$((port + 8)) \
  -volume.port=$((port + 9)) -volume.port.grpc=$((port + 10)) -filer.port=$((port + 11)) -filer.port.grpc=$((port + 12))
for i in 0 1; do
  start "vllm-$i" env CUDA_VISIBLE_DEVICES="${gpus[$i]}" VLLM_HOST_IP=127.0.0.1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=True \
    vllm serve "$model" --host 127.0.0.1 --port $((port + 3 + i)) --enable-lora --max-loras 4 --enable-prompt-tokens-details \
    --kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:0","replay_endpoint":"tcp://*:0"}' \
    "${vllm_flags[@]}"
done

echo "== Uploading the adapter to s3://adapters/customers/acme"
await s3 s3_put adapters
for file in adapter_config.json adapter_model.safetensors; do
  s3_put "adapters/customers/acme/$file" -T "$adapter/$file"
done

echo "== Starting the router"
for i in 0 1; do
  await "vllm-$i" curl -fs "http://127.0.0.1:$((port + 3 + i))/health"
done
start router kvrouter serve --http "$router" --admin "$admin" --grpc "127.0.0.1:$((port + 2))" --state-dir "$work/state" \
  --worker "http://127.0.0.1:$((port + 3)),name=a" --worker "http://127.0.0.1:$((port + 4)),name=b" \
  --lora-resolver s3://adapters/customers
await router curl -fs "http://$admin/readyz"

ask() { # QUESTION
  local system
  system=$(printf 'You answer for Acme. Be brief, and quote the order number. %.0s' {1..20})
  curl -sS --fail-with-body -D "$work/headers" -o "$work/reply" "http://$router/v1/chat/completions" -H 'Content-Type: application/json' -d '{
    "model": "acme", "max_tokens": 16,
    "messages": [{"role": "system", "content": "'"$system"'"}, {"role": "user", "content": "'"$1"'"}]
  }' || { cat "$work/reply" >&2 && exit 1; }
  grep -i '^x-kvrouter-worker:' "$work/headers" | tr -d '\r'
  grep -Eo '"(prompt|cached)_tokens": ?[0-9]+' "$work/reply"
}

echo "== First request: the router finds acme in S3, and one worker loads it"
ask "Where is order 1?"
echo "== Second request: it goes to the worker that has the adapter and the prefix"
ask "Can I return order 2?"
echo "== The registry"
kvrouter lora list --admin "http://$admin"
