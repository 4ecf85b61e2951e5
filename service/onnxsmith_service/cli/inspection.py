"""The read-only commands `inspect` and `rules`."""

from collections import Counter
from typing import TYPE_CHECKING

import onnxsmith
from onnxsmith.common.errors import InputError
from onnxsmith_service.cli import options
from onnxsmith_service.cli.display import print_json, print_lines, print_table

if TYPE_CHECKING:
    from onnxsmith.schemas.inspection import Inspection


def inspect_model(
    model_path: options.ModelPath,
    *,
    samples_path: options.SamplesPath = None,
    spec_path: options.SpecPath = None,
    as_json: options.AsJson = False,
    server_url: options.ServerUrl = None,
) -> None:
    """Describe a model, and validate samples against it.

    Exit status: 0, or 2 if a job would reject the model or the samples.
    """
    from onnxsmith.schemas.spec import read_spec

    if server_url:
        from onnxsmith_service.client import Client

        with Client(server_url) as client:
            inspection = client.inspect(model_path, samples_path, read_spec(spec_path))
    else:
        inspection = onnxsmith.inspect(model_path, samples_path, read_spec(spec_path))

    if as_json:
        print_json(inspection)
    else:
        _print_inspection(inspection)
    if inspection.samples and inspection.samples.error:
        error = inspection.samples.error
        raise InputError(error.code, error.message, error.hint)


def _print_inspection(inspection: Inspection) -> None:
    from onnxsmith.reporting.formatting import format_count, format_file_size

    model = inspection.model
    size = f"{format_file_size(model.size_bytes)}, {format_count(model.nodes, 'node')}"
    print_lines(f"{model.name}: {size}, opset {model.opset}, IR version {model.ir_version}", "")

    io_rows = [("input", value.name, value.type) for value in model.inputs]
    io_rows += [("output", value.name, value.type) for value in model.outputs]
    print_table(["I/O", "NAME", "TYPE"], io_rows)
    print()

    print_table(["OPERATOR", "NODES"], Counter(model.operators).most_common())
    print()

    target_rows = []
    for placement in inspection.placements:
        op_types = sorted({fallback.op_type for fallback in placement.fallbacks})
        target_rows.append((placement.target, len(placement.fallbacks), ", ".join(op_types)))
    print_table(["TARGET", "FALLBACKS", "OPERATORS"], target_rows)

    if samples := inspection.samples:
        sample_count = format_count(samples.count, "sample")
        print_lines("", f"{sample_count} read, {samples.labelled:,} with a label")


def list_rules(*, as_json: options.AsJson = False) -> None:
    """List the rewrite rules, with the ids that 'skip_rules' accepts."""
    from onnxsmith.passes.legalization import LEGALIZATION_RULES
    from onnxsmith.passes.rules import RULES

    rules = [*RULES, *LEGALIZATION_RULES]
    if as_json:
        rule_documents = [
            {"name": rule.id, "summary": rule.summary, "timed": rule.requires_benchmark}
            for rule in rules
        ]
        print_json(rule_documents)
        return
    id_width = max(len(rule.id) for rule in rules)
    for rule in rules:
        suffix = " (kept only if it benchmarks no slower)" if rule.requires_benchmark else ""
        print_lines(f"{rule.id:{id_width}}  {rule.summary}{suffix}")
