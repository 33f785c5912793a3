"""Autocast, master weights, and the user's edits of weights."""
