"""`equipart sweep` and `equipart status`: many runs, on this machine or on SLURM."""
