"""How a run heals itself: from loss spikes, divergence and running out of memory."""
