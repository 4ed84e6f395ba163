"""From a command line to checked configs, to launched runs, and from a run directory to a trained model."""
