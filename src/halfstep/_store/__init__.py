"""The owner of all memory. Others read and write fp32 runs, and never know a buffer's code or place."""
