"""Ready-made models, data and tasks. They use only the public API, so any of them can be copied and changed."""
