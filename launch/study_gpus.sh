#!/usr/bin/env bash
# Runs a study on one machine, with one worker for each GPU. The workers log to DIR/gpu<N>.log.
#
#   launch/study_gpus.sh 0,1,2,3 DIR shortcuts --seeds=5
set -euo pipefail
(($# > 2)) || { echo "usage: $0 GPUS DIR STUDY ..." >&2; exit 2; }
IFS=, read -ra gpus <<<"$1"
study_directory=$2
shift 2
mkdir -p -- "$study_directory"

workers=()
for gpu in "${gpus[@]}"; do
    CUDA_VISIBLE_DEVICES=$gpu python -m resnets.main study --workdir="$study_directory" "$@" \
        >>"$study_directory/gpu$gpu.log" 2>&1 &
    workers+=($!)
done
# A script's background jobs ignore Ctrl-C, so it is forwarded as TERM, on which they save.
trap 'kill -TERM "${workers[@]}" 2>/dev/null || true; wait; exit 143' INT TERM HUP

status=0
for index in "${!workers[@]}"; do
    log_file=$study_directory/gpu${gpus[index]}.log
    wait "${workers[index]}" || { status=$?; tail -n 3 -- "$log_file" >&2; }
done
((status == 0)) || exit "$status"
exec python -m resnets.main report "$study_directory"
