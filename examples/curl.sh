#!/bin/sh
# Reads the demo with nothing but curl, into the current folder.
#
#   dataservice serve
#   sh examples/curl.sh http://127.0.0.1:8000
set -eu
url=${1:-http://127.0.0.1:8000}

# What the server has.
curl -fsS "$url/datasets" -o datasets.json

# Step 3 of epoch 0 for the second of two ranks, as a safetensors file and as JSON.
batch="$url/loaders/demo/batches/3?epoch=0&rank=1&world_size=2&batch_size=4"
curl -fsS "$batch" -o batch.safetensors
curl -fsS "$batch" -H 'Accept: application/json' -o batch.json

# A whole shuffled epoch: safetensors files, end to end.
curl -fsS "$url/stream" -H 'Content-Type: application/json' -o epoch.frames \
    -d '{"loader": "demo", "options": {"batch_size": 256, "shuffle": true}}'
