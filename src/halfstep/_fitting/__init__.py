"""Whether a run fits: a trace of one micro-batch, its peak under a plan, and the settings to choose."""
