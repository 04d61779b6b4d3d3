# Several processes under DeepSpeed ZeRO-2. Batch sizes and clipping come from the command's flags.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  offload_optimizer_device: none
  zero3_init_flag: false
# The trainer itself computes in bfloat16. DeepSpeed's mode would also store the adapter that way.
mixed_precision: "no"
num_machines: 1
num_processes: 2
use_cpu: false
