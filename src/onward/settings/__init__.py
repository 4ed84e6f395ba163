"""The typed config schema and the readers of what people type. Imports neither torch nor Hydra."""
