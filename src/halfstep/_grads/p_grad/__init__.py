"""What a script sees in `p.grad`, and what follows from its uses of that."""
