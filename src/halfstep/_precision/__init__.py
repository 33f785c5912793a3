"""Autocast, the loss scale, master weights, and the user's edits of weights."""
