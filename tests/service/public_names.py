"""Collects the names that users' programs depend on, without their descriptive text.

Run `python tests/service/public_names.py` to rewrite the snapshot after an intended addition.
"""

import json
from pathlib import Path

import typer

import onnxsmith
from onnxsmith.common import limits
from onnxsmith.passes.legalization import LEGALIZATION_RULES
from onnxsmith.passes.rules import RULES
from onnxsmith_service import Client
from onnxsmith_service.cli.app import app
from onnxsmith_service.common.settings import Settings
from onnxsmith_service.server.app import create_app
from onnxsmith_service.storage import tables

SNAPSHOT_PATH = Path(__file__).with_suffix(".json")
_DESCRIPTIVE_KEYS = {"description", "examples", "summary", "title"}


def strip_descriptions(document):
    if isinstance(document, list):
        return [strip_descriptions(item) for item in document]
    if not isinstance(document, dict):
        return document
    # A property that is named "summary" maps to a schema, and is kept.
    return {
        key: strip_descriptions(value)
        for key, value in document.items()
        if key not in _DESCRIPTIVE_KEYS or isinstance(value, dict)
    }


def collect_commands(command):
    if subcommands := getattr(command, "commands", None):
        return {name: collect_commands(subcommand) for name, subcommand in subcommands.items()}
    return [
        " ".join([*parameter.opts, *parameter.secondary_opts])
        if parameter.param_type_name == "option"
        else "ARGUMENT"
        for parameter in command.params
    ]


def collect_public_names():
    setting_names = [f"ONNXSMITH_{name.upper()}" for name in Settings.model_fields]
    return {
        "library": sorted(onnxsmith.__all__),
        "client": sorted(name for name in vars(Client) if not name.startswith("_")),
        "commands": collect_commands(typer.main.get_command(app)),
        "environment_variables": sorted({*setting_names, *limits.VARIABLES}),
        "rule_ids": sorted(rule.id for rule in (*RULES, *LEGALIZATION_RULES)),
        "tables": {
            table.name: [column.name for column in table.columns]
            for table in tables.metadata.sorted_tables
        },
        "report_schema": strip_descriptions(onnxsmith.Report.model_json_schema()),
        "openapi": strip_descriptions(create_app(None).openapi()),
    }


if __name__ == "__main__":
    SNAPSHOT_PATH.write_text(json.dumps(collect_public_names(), indent=1, sort_keys=True) + "\n")
