#!/usr/bin/env bash
# Trains on several GPUs of one machine. One process drives them all.
#
#   launch/gpus.sh 0,1,2,3 --config=imagenet_resnet --config.data.dir=DIR
set -euo pipefail
export CUDA_VISIBLE_DEVICES="${1:?the first argument must list the GPUs, as in 0,1,2,3}"
shift
exec python -m resnets.main "$@"
