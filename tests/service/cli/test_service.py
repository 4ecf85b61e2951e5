import pytest

from service.harness import assert_command_failed, run_command


@pytest.mark.local
def test_serve_exits_with_2_when_port_is_in_use(server, tmp_path):
    result = run_command("serve", "--data", tmp_path / "data", "--port", server.port)
    assert_command_failed(result, 2, str(server.port))


def test_serve_exits_with_2_when_setting_is_invalid(tmp_path):
    result = run_command("serve", "--data", tmp_path, "--port", 0, ONNXSMITH_WORKERS="many")
    assert_command_failed(result, 2, "ONNXSMITH_WORKERS")


def test_serve_exits_with_2_when_data_directory_is_file(model):
    assert_command_failed(run_command("serve", "--port", 0, "--data", model), 2, model.name)
