"""Ready-made models, data and tasks. They use only the public API, so each can be copied and changed."""
