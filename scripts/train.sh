#!/usr/bin/env bash
# Trains RP-OPSD. Arguments go on to `thinktrim distill`; docs/rp_opsd.md lists the variables.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

pass DATA_PATH --data
pass MODEL_NAME --model
pass OUTPUT_DIR --out
pass PER_DEVICE_BATCH_SIZE --batch-size
pass EFFECTIVE_BATCH_SIZE --effective-batch-size
pass VLLM_GPU_MEMORY_UTILIZATION --gpu-memory-utilization
pass ATTN_IMPLEMENTATION --attention
[[ "${WANDB_MODE:-disabled}" == disabled ]] || flags+=(--wandb)
use_gpus CUDA_DEVICES
processes="${NUM_PROCESSES:-$((gpus > 0 ? gpus : 1))}"
[[ "$processes" =~ ^[1-9][0-9]*$ ]] || fail "NUM_PROCESSES is $processes; it must be at least 1."
distill=(-m thinktrim distill ${flags[@]+"${flags[@]}"} "$@")

((processes > 1)) || [[ -n "${ACCELERATE_CONFIG:-}" ]] || exec "$python" "${distill[@]}"

config="${ACCELERATE_CONFIG:-$root/configs/accelerate_zero2.yaml}"
[[ -f "$config" ]] || fail "There is no file $config; check ACCELERATE_CONFIG."
has_deepspeed="import importlib.metadata as packages; packages.version('deepspeed')"
# Under the launcher, a mistake would be buried in every process's traceback.
if grep -q DEEPSPEED "$config" && ! "$python" -c "$has_deepspeed" 2>/dev/null; then
  fail "$config needs DeepSpeed; pip install 'thinktrim[deepspeed]', or use one process."
fi
WORLD_SIZE="$processes" "$python" "${distill[@]}" --check
exec "$python" -m accelerate.commands.launch --config_file "$config" --num_processes "$processes" \
  --main_process_port "${MAIN_PROCESS_PORT:-0}" "${distill[@]}"
