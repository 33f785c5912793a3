"""From that gradient to new weights on every rank: the rules, their state, and the EMA."""
