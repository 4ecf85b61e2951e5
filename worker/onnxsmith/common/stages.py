"""The stages of a job, in execution order."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stage:
    # The value of `Progress.stage`. It is part of the public API.
    name: str
    description: str
    # The fraction of a typical job's time that precedes the stage.
    start_fraction: float


STAGES = {
    stage.name: stage
    for stage in (
        Stage("load", "Load", 0.0),
        Stage("samples", "Samples", 0.04),
        Stage("reference", "Reference", 0.08),
        Stage("rewrites", "Rewrite", 0.2),
        Stage("precision", "Precision", 0.35),
        Stage("verify", "Verify", 0.8),
        Stage("latency", "Benchmark", 0.88),
        Stage("report", "Report", 0.97),
    )
}
