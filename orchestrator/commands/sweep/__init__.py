"""`sweep`: many runs of one job, each with other hyperparameters."""
