"""ZeRO stage 3, on FSDP2: choosing units, sharding, filling a model from the meta device, and reducing."""
