"""From arguments and a model to one frozen `Plan`. Nothing here allocates, or changes the user's objects."""
