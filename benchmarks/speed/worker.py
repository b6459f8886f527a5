"""One job for one implementation, in a process of its own. It prints the result as JSON."""

import importlib
import json
import resource
import sys
from contextlib import nullcontext

import torch

from benchmarks.speed.workloads import Job

MEMORY_CAP = 20 << 30

if __name__ == "__main__":
    module, variant, job_json, seconds = sys.argv[1:]
    job = Job(**json.loads(job_json))
    if job.device == "cpu":  # CUDA reserves far more address space than it uses.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    torch.backends.cudnn.allow_tf32 = False  # cuDNN's LSTM would be less precise than ours.
    torch.manual_seed(0)
    backend = nullcontext()
    if variant == "reference":
        backend = importlib.import_module("pyg_sage_ext.backends").use_backend("reference")
    try:
        with backend:
            run_job = importlib.import_module(f"benchmarks.speed.{module}").run_job
            result = run_job(job, variant, float(seconds))
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "alloc" not in str(error):
            raise
        result = {"failed": "no memory"}
    print(json.dumps(result | {"torch": torch.__version__}))
