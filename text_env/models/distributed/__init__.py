"""Running a model in several processes: data parallelism, and sharding with FSDP2."""
