"""What every other part uses: ranks, the device, counters, losses, seeds and hooks."""
