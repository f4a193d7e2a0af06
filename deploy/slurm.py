"""python deploy/slurm.py JOB.toml [DAY], on a login node with dask-jobqueue and cryptography installed."""

import sys

from dask_jobqueue import SLURMCluster
from distributed import Client

import bigtx

SETTINGS = {
    "cores": 8,
    "processes": 1,  # the threads of a process share the libraries and the model
    "memory": "32GB",
    "walltime": "02:00:00",
    "security": True,  # TLS with keys made for this run, since other users share the network
    # These override Dask's `distributed.nanny.pre-spawn-environ`, whose default makes large arrays slow.
    "job_script_prologue": ["export MALLOC_TRIM_THRESHOLD_=67108864 MALLOC_MMAP_THRESHOLD_=33554432"],
    "scheduler_options": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    "worker_extra_args": ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
}

if __name__ == "__main__":
    with SLURMCluster(**SETTINGS) as cluster, Client(cluster):
        cluster.scale(jobs=4)  # the run starts with the first, and the others take their share as they arrive
        bigtx.job(sys.argv[1], date=sys.argv[2] if len(sys.argv) > 2 else None, timeout="1h")
