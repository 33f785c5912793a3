"""What halfstep takes from torch: collectives, devices, parts of tensors, and the private API."""
