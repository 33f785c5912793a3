"""From that gradient to new weights on every rank."""
