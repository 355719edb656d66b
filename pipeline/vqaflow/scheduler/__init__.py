"""The integration with Snakemake and Slurm: the rules' callbacks, job submission, time limits and live progress."""
