# Data parallel on one machine, with a process for each GPU. Where there is no GPU, they share the CPU.
#   accelerate launch --config_file configs/accelerate-one-machine.yaml --num_processes 4 ppo_train.py ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no"
