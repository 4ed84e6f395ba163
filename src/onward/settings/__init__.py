"""The typed config schema and the readers of what people type. No torch, and Hydra only on demand."""
