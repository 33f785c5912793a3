"""Checkpoints, and the ways in and out of plain PyTorch. They see only the plan and the store.

The caller has made sure that no round or weight is in flight, and that edits to the weights have been followed.
"""
