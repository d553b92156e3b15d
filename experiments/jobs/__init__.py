"""Run many independent jobs, on this machine or on a Slurm cluster."""

from pinglab.experiments.jobs.local import Local
from pinglab.experiments.jobs.runner import Job, Runner, run_jobs
from pinglab.experiments.jobs.slurm import Slurm

__all__ = ["Job", "Local", "Runner", "Slurm", "run_jobs"]
