"""Process groups, the message between hosts, the model's buffers, and pipeline schedules."""
