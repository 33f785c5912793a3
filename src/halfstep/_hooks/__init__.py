"""All that is done to the user's objects, on one undo stack."""
