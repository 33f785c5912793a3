"""A checkpoint's files, with no model and no process group. Errors are OSError or ValueError, fit for a user."""
