"""Muon in plain PyTorch. `_optim/muon.py` runs it on shards."""
