#!/bin/sh
# For cron or a CI schedule: nightly.sh MANIFEST OUT [more arguments of `batchconv run`]
#
# Converts what changed, on the cluster whose job server RAY_API_SERVER_ADDRESS names, and compares each model with
# the last complete run in OUT. It exits nonzero if the job fails; see the job's log and OUT/report.html.
set -eu
if [ $# -lt 2 ]; then
  echo "usage: $0 MANIFEST OUT [arguments of batchconv run]" >&2
  exit 2
fi
manifest=$1 output_directory=$2
shift 2
cd "$(dirname "$0")/.."
exec ray job submit --log-color false --runtime-env jobs/runtime_env.yaml -- \
  python jobs/convert_zoo.py "$manifest" -o "$output_directory" --baseline "$output_directory" "$@"
