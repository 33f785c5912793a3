"""The memory that gradients lie in."""
