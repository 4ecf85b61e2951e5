"""The `onnxsmith` command. Every child process imports this module, so it imports little."""

from onnxsmith_service.common.interpreter import tune_interpreter


def main() -> None:
    tune_interpreter()
    from onnxsmith_service.cli.app import run_app

    run_app()
