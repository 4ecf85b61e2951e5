"""Measure the CLI's startup time, and the latency and throughput of tiny jobs on two workers."""

from concurrent.futures import ThreadPoolExecutor
from itertools import count
from statistics import median
from typing import Any

from service_common import (
    TWO_WORKERS_READY_PATTERN,
    create_argument_parser,
    harness,
    measure_duration_s,
    start_backend,
)

_SPECS = {"default spec": "{}", "measure_latency off": harness.UNTIMED_SPEC}
_CLIENT_THREAD_COUNT = 8
_WARMUP_JOB_COUNT = 4
_HELP_RUN_COUNT = 9
# Each model has different weights, so that neither its upload nor its result is reused.
_weight_scales = count(2)


def run_job(server: Any, spec: str) -> None:
    """Upload a model, wait for its job and download the result."""
    model = harness.make_scaled_model(next(_weight_scales))
    job = server.run_job(model, spec=spec)
    assert job["status"] == "succeeded", job
    server.http.get(f"/v1/jobs/{job['id']}/model").raise_for_status()


def run_concurrent_jobs(server: Any, spec: str, job_count: int) -> None:
    with ThreadPoolExecutor(_CLIENT_THREAD_COUNT) as executor:
        futures = [executor.submit(run_job, server, spec) for _ in range(job_count)]
        for future in futures:
            future.result()


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--jobs", type=int, default=100)
    arguments = parser.parse_args()
    job_count = arguments.jobs
    startups_s = [measure_duration_s(harness.run_command, "--help") for _ in range(_HELP_RUN_COUNT)]
    print(f"onnxsmith --help: median {median(startups_s):.3f} s")
    with start_backend(arguments.backend) as backend, harness.Server(backend, workers=2) as server:
        server.wait_for_log(TWO_WORKERS_READY_PATTERN)
        run_concurrent_jobs(server, harness.UNTIMED_SPEC, _WARMUP_JOB_COUNT)
        for name, spec in _SPECS.items():
            latencies_s = [measure_duration_s(run_job, server, spec) for _ in range(job_count // 5)]
            duration_s = measure_duration_s(run_concurrent_jobs, server, spec, job_count)
            print(
                f"{name}: median {median(latencies_s):.3f} s, maximum {max(latencies_s):.3f} s; "
                f"{job_count / duration_s:.1f} jobs per second"
            )


if __name__ == "__main__":
    main()
