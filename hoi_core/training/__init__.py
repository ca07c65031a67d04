"""Trains a DiT under FSDP2 or ZeRO-3, checkpoints it, and exports bundles."""
