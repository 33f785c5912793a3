"""`graphed`: whole steps as CUDA graphs."""
