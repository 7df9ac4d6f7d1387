"""Finds and reads checkpoints and LoRA adapters, and cuts out each rank's shard. It knows no architecture."""
