#!/usr/bin/env bash
# Installs the package on every host of an existing Cloud TPU slice, and trains on all of them.
#
#   launch/tpu_slice.sh TPU_NAME ZONE GIT_URL --config=imagenet_resnet \
#       --config.data.dir=/mnt/data --workdir=/mnt/runs/resnet50
#
# Both directories must be mounted on every host. uv fetches Python 3.14 where a host lacks it.
# The run outlives the SSH connection, and logs to ~/resnets.log. This saves and stops it:
#
#   gcloud compute tpus tpu-vm ssh TPU_NAME --zone=ZONE --command='kill $(cat resnets.pid)'
set -euo pipefail
(($# > 3)) || { echo "usage: $0 TPU_NAME ZONE GIT_URL --config=C ..." >&2; exit 2; }
name=$1 zone=$2
shift 2

# shellcheck disable=SC2016 # Each host expands these variables.
host_script='set -eu
exec 9>>resnets.lock
flock --nonblock 9 || { echo "A run is in progress on this host: see resnets.log." >&2; exit 1; }
python3 -m pip install --quiet --upgrade --target=resnets-uv uv
resnets-uv/bin/uv venv --quiet --clear --python=3.14 resnets-env
resnets-uv/bin/uv pip install --quiet --python=resnets-env "resnets[tpu] @ git+$1"
shift
: >resnets.log
nohup resnets-env/bin/resnets --distributed "$@" >>resnets.log 2>&1 </dev/null &
echo $! >resnets.pid
tail --lines=+1 --follow --sleep-interval=0.2 --pid=$! resnets.log 9>&-
wait $!'

# Each argument is quoted, so that the remote shells do not expand it.
printf -v command '%q ' bash -c "$host_script" bash "$@"
exec gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all --command="$command"
