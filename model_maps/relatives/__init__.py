"""Models that were released with code of their own, and that a class of transformers computes exactly."""
