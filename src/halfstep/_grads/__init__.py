"""From backward to one gradient that all ranks agree on, and its norm."""
