"""Starting jobs: local processes, SageMaker, SLURM and sweeps, and the check to run before them."""
