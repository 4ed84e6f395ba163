"""A checkpoint as a model that MLflow can load anywhere."""
