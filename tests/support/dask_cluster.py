"""Dask on loopback."""

import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def start_dask_cluster(directory, count=2, thread_count=1):
    """Start a scheduler and worker processes. Nannies would start workers that listen on every interface."""
    from distributed import LocalCluster

    private = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=0, host="127.0.0.1", scheduler_kwargs=private) as cluster:
        options = "--no-nanny --host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"
        command = [sys.executable, "-m", "dask", "worker", cluster.scheduler_address, *options.split()]
        command += ["--nthreads", str(thread_count)]
        workers = [subprocess.Popen([*command, "--local-directory", directory]) for _ in range(count)]
        try:
            cluster.wait_for_workers(count, timeout=120)
            yield cluster.scheduler_address
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
