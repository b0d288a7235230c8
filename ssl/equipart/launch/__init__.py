"""Launching jobs: local ranks, SageMaker, sweeps and SLURM, and `equipart check`."""
