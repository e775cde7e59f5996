#!/usr/bin/env bash
# Runs SeaweedFS as an S3 server on loopback, in the foreground, with the tests' credentials. It needs `weed`.
#
#   compose/s3.sh DIRECTORY [PORT]
#
# It also listens on the three ports after PORT, and on those four plus 10,000.
set -euo pipefail

directory=${1:?usage: s3.sh DIRECTORY [PORT]}
port=${2:-8333}
mkdir -p "$directory"
cd "$directory"

AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=secret-of-the-test exec weed server -dir=. -ip=127.0.0.1 \
  -master.telemetry=false -master.volumeSizeLimitMB=64 -volume.max=1000 -s3 -s3.port.iceberg=0 \
  -s3.port="$port" -master.port=$((port + 1)) -volume.port=$((port + 2)) -filer.port=$((port + 3))
