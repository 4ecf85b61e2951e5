"""Benchmark onnxsmith against other optimizers, and print the tables of docs/benchmarks.md."""

import argparse
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import catalog
import comparisons
from evaluation import BenchmarkModel
from processes import SOURCE_DIRECTORY
from scaling import print_scaling_table

_INTERFACE_MODEL_NAMES = ("mobilenetv2", "distilbert")
_SERVICE_COMMANDS = [
    ("service_speed.py", "local"),
    ("service_backlog.py", "local"),
    ("service_backlog.py", "shared"),
    *(("service_large.py", "local", "--precision", name) for name in ("fp32", "fp16", "int8")),
]
_FAULT_INJECTION_COMMANDS = [
    ("service_soak.py", "local"),
    ("service_soak.py", "shared"),
    ("service_fuzz.py", "shared"),
]


def _run_scripts(title: str, commands: Iterable[Sequence[str | Path]]) -> None:
    print(f"\n### {title}\n", flush=True)
    for command in commands:
        subprocess.run([sys.executable, *command], cwd=SOURCE_DIRECTORY.parent, check=True)


def run_interface_benchmarks(models: Sequence[BenchmarkModel]) -> None:
    paths = []
    for model in models:
        if model.name in _INTERFACE_MODEL_NAMES:
            paths += [model.path, model.samples_directory]
    _run_scripts("Interfaces", [["service_interfaces.py", *paths]] if paths else [])


def run_service_benchmarks(_models: Sequence[BenchmarkModel]) -> None:
    _run_scripts("The service", _SERVICE_COMMANDS)


def run_fault_injection(_models: Sequence[BenchmarkModel]) -> None:
    _run_scripts("Fault injection", _FAULT_INJECTION_COMMANDS)


_PARTS = {
    "int8": comparisons.print_int8_table,
    "lossless": comparisons.print_lossless_table,
    "fp16": comparisons.print_fp16_table,
    "int4": comparisons.print_int4_table,
    "cost": comparisons.print_cost_table,
    "growth": print_scaling_table,
    "interfaces": run_interface_benchmarks,
    "service": run_service_benchmarks,
    "faults": run_fault_injection,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory of 224 or more photographs")
    parser.add_argument("sentences", type=Path, help="a file of 224 or more English lines")
    parser.add_argument("--parts", nargs="*", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--models", nargs="+", choices=catalog.MODELS, default=list(catalog.MODELS))
    arguments = parser.parse_args()
    models = [
        BenchmarkModel(name, arguments.images, arguments.sentences) for name in arguments.models
    ]
    for part in arguments.parts:
        _PARTS[part](models)


if __name__ == "__main__":
    main()
