"""Results replace only files that onnxsmith wrote, also after an interruption."""

import itertools
import json
import os
import random
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import onnx
import pytest

import onnxsmith
from onnxsmith.reporting.output_directory import (
    OPTIMIZATION_FILES,
    REPORT_FILES,
    check_output_directory,
    replace_results,
)
from onnxsmith.reporting.output_ownership import MANIFEST_FILE
from onnxsmith.schemas.report import GateError
from worker.assertions import raises_input_error
from worker.builders import make_model

SPEC = {"measure_latency": False}
RELEASE_ARCHIVE = Path(__file__).parents[2] / "service/stored/0.1.0.tar.gz"


@pytest.fixture
def model_path(tmp_path):
    proto = make_model("g (float[N,8] x) => (float[N,8] y) { y = MatMul(x, w) }", w=(8, 8))
    onnx.save(proto, tmp_path / "original.onnx")
    return tmp_path / "original.onnx"


@pytest.fixture
def output_directory(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture
def released_directory(output_directory):
    """An output directory with a verified result of release 0.1.0."""
    names = {"model": "model.onnx", "report": "report.json"}
    with tarfile.open(RELEASE_ARCHIVE) as archive:
        prefix = next(Path(name).parent for name in archive.getnames() if name.endswith("/model"))
        for member in archive:
            path = Path(member.name)
            if path.parent == prefix:
                content = archive.extractfile(member).read()
                (output_directory / names.get(path.name, path.name)).write_bytes(content)
    assert len(read_files(output_directory)) == 5
    return output_directory


def list_names(directory):
    return {path.name for path in directory.iterdir()}


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def read_results(directory):
    return {name: data for name, data in read_files(directory).items() if name[0] != "."}


def write_result(directory, content, staged_names=OPTIMIZATION_FILES, names=OPTIMIZATION_FILES):
    with replace_results(directory, names) as staging_directory:
        for name in staged_names:
            (staging_directory / name).write_bytes(content)


def update_report(directory, **fields):
    path = directory / "report.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | fields))


def assert_rejected_unchanged(directory):
    previous_files = read_files(directory)
    with raises_input_error("bad_output"):
        check_output_directory(directory, OPTIMIZATION_FILES)
    with raises_input_error("bad_output"):
        write_result(directory, b"new")
    assert read_files(directory) == previous_files


@pytest.mark.parametrize("name", [*OPTIMIZATION_FILES, MANIFEST_FILE])
def test_optimize_rejects_user_file_before_any_stage(model_path, output_directory, name):
    (output_directory / name).write_bytes(b"user")
    progress_events = []
    with raises_input_error("bad_output"):
        onnxsmith.optimize(
            model_path, spec=SPEC, out=output_directory, on_progress=progress_events.append
        )
    assert (progress_events, read_files(output_directory)) == ([], {name: b"user"})


def test_compare_rejects_user_report_and_preserves_user_model(model_path, output_directory):
    second_path = output_directory / "model.onnx"
    second_path.write_bytes(model_path.read_bytes())
    (output_directory / "report.html").write_bytes(b"user")
    progress_events = []
    options = {"spec": SPEC, "out": output_directory}
    with raises_input_error("bad_output"):
        onnxsmith.compare(model_path, second_path, **options, on_progress=progress_events.append)
    assert progress_events == []
    (output_directory / "report.html").unlink()
    for _ in range(2):
        onnxsmith.compare(model_path, second_path, **options)
    assert_rejected_unchanged(output_directory)
    assert second_path.read_bytes() == model_path.read_bytes()


def test_optimize_preserves_file_created_during_job(model_path, output_directory):
    def create_file(_progress):
        (output_directory / "model.onnx").write_bytes(b"user")

    with raises_input_error("bad_output"):
        onnxsmith.optimize(model_path, spec=SPEC, out=output_directory, on_progress=create_file)
    assert list_names(output_directory) == {"model.onnx"}
    assert read_files(output_directory) == {"model.onnx": b"user"}


def test_optimize_replaces_own_result_unless_it_is_the_input(model_path, released_directory):
    for _ in range(2):
        report = onnxsmith.optimize(model_path, spec=SPEC, out=released_directory)
    files = read_files(released_directory)
    assert sha256(files["model.onnx"]).hexdigest() == report.optimized.sha256
    with raises_input_error("bad_output"):
        onnxsmith.optimize(released_directory / "model.onnx", spec=SPEC, out=released_directory)
    assert read_files(released_directory) == files
    (released_directory / MANIFEST_FILE).unlink()  # As after `cp out/* elsewhere`.
    gated_spec = SPEC | {"require": {"max_size_mb": 1e-6}}
    with pytest.raises(GateError):
        onnxsmith.optimize(model_path, spec=gated_spec, out=released_directory)
    assert list_names(released_directory) == {*REPORT_FILES, MANIFEST_FILE}


@pytest.mark.parametrize("path", ["file", "file/below", "dangling", "x" * 300])
def test_check_rejects_unusable_directory(tmp_path, path):
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to("absent")
    with raises_input_error("bad_output"):
        check_output_directory(tmp_path / path, REPORT_FILES)


@pytest.mark.parametrize("name", OPTIMIZATION_FILES)
def test_replace_rejects_modified_result(output_directory, name):
    write_result(output_directory, b"old")
    (output_directory / name).write_bytes(b"OLD")
    assert_rejected_unchanged(output_directory)


@pytest.mark.parametrize("name", ["model.onnx", "report.md", MANIFEST_FILE])
@pytest.mark.parametrize("target", ["../moved", "../absent", ".."])
def test_replace_rejects_symlink(output_directory, tmp_path, name, target):
    write_result(output_directory, b"old")
    (output_directory / name).rename(tmp_path / "moved")
    (output_directory / name).symlink_to(target)
    assert_rejected_unchanged(output_directory)
    assert (output_directory / name).is_symlink()


def test_replace_preserves_hard_link_and_follows_directory_symlink(output_directory, tmp_path):
    write_result(output_directory, b"old")
    (tmp_path / "backup").hardlink_to(output_directory / "report.md")
    (tmp_path / "link").symlink_to(output_directory)
    write_result(tmp_path / "link", b"new")
    assert (tmp_path / "backup").read_bytes() == b"old"
    assert set(read_results(output_directory).values()) == {b"new"}


@pytest.mark.parametrize("name", OPTIMIZATION_FILES)
def test_replace_rejects_modified_file_without_manifest(released_directory, name):
    with (released_directory / name).open("ab") as file:
        file.write(b"user\n")
    assert_rejected_unchanged(released_directory)


@pytest.mark.parametrize("fields", [{"kind": "comparison"}, {"status": "gate_missed"}])
def test_replace_rejects_model_when_reported_job_wrote_none(released_directory, fields):
    update_report(released_directory, **fields)
    assert_rejected_unchanged(released_directory)


def test_replace_accepts_external_data_in_report_digest(released_directory):
    (released_directory / "model.onnx.data").write_bytes(b"weights")
    content = (released_directory / "model.onnx").read_bytes() + b"weights"
    update_report(released_directory, optimized={"sha256": sha256(content).hexdigest()})
    write_result(released_directory, b"new", REPORT_FILES)
    assert read_results(released_directory) == dict.fromkeys(REPORT_FILES, b"new")


def test_replace_retains_model_ownership_when_only_reports_change(released_directory):
    original = (released_directory / "model.onnx").read_bytes()
    write_result(released_directory, b"comparison", REPORT_FILES, REPORT_FILES)
    assert (released_directory / "model.onnx").read_bytes() == original
    write_result(released_directory, b"new")
    assert set(read_results(released_directory).values()) == {b"new"}


def test_replace_preserves_previous_result_when_staging_fails(output_directory):
    write_result(output_directory, b"old")
    previous_files = read_files(output_directory)
    with pytest.raises(FileNotFoundError):
        write_result(output_directory, b"new", ["model.onnx", "absent/file"])
    assert read_files(output_directory) == previous_files
    assert list_names(output_directory) == previous_files.keys()


@pytest.mark.parametrize("is_killed", [False, True])
def test_replace_recovers_from_interruption_at_every_step(tmp_path, monkeypatch, is_killed):
    new_names = ("model.onnx", *REPORT_FILES)
    old_files = dict.fromkeys(OPTIMIZATION_FILES, b"old")
    new_files = dict.fromkeys(new_names, b"new")

    def wrap_operation(operation, counter, failing_index):
        def run_operation(*arguments, **options):
            index = next(counter)
            # A killed process performs no later operation either.
            if index == failing_index or (is_killed and index > failing_index):
                raise KeyboardInterrupt
            return operation(*arguments, **options)

        return run_operation

    for failing_index in itertools.count():
        directory = tmp_path / str(failing_index)
        write_result(directory, b"old")
        counter = itertools.count()
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            for name in ("replace", "unlink"):
                patch.setattr(os, name, wrap_operation(getattr(os, name), counter, failing_index))
            write_result(directory, b"new", new_names)
            break
        results = read_results(directory)
        if "model.onnx" in results or not is_killed:
            assert results in (old_files, new_files)
        else:
            assert (directory / ".onnxsmith-staging/model.onnx").read_bytes() == b"new"
        write_result(directory, b"next")
        assert list_names(directory) == {*OPTIMIZATION_FILES, MANIFEST_FILE}
    assert failing_index > len(new_names)


def test_replace_serializes_concurrent_writers(output_directory):
    def write_index(index):
        check_output_directory(output_directory, OPTIMIZATION_FILES)
        write_result(output_directory, str(index).encode())

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(write_index, range(24)))
    assert len(set(read_results(output_directory).values())) == 1


@pytest.mark.parametrize("seed", range(10))
def test_replace_never_changes_user_files_in_random_history(output_directory, seed):
    generator = random.Random(seed)
    user_files = {}
    # The staged and the replaced names of a verified job, a failed gate and a comparison.
    scenarios = [
        (OPTIMIZATION_FILES, OPTIMIZATION_FILES),
        (REPORT_FILES, OPTIMIZATION_FILES),
        (REPORT_FILES, REPORT_FILES),
    ]
    for step in range(40):
        action = generator.random()
        name = generator.choice(OPTIMIZATION_FILES)
        staged_names, names = generator.choice(scenarios)
        if action < 0.1:
            (output_directory / name).write_bytes(user_files.setdefault(name, b"user"))
        elif action < 0.6:
            (output_directory / name).unlink(missing_ok=True)
            user_files.pop(name, None)
        elif user_files.keys() & names:
            with raises_input_error("bad_output"):
                write_result(output_directory, b"%d" % step, staged_names, names)
        else:
            write_result(output_directory, b"%d" % step, staged_names, names)
        assert user_files.items() <= read_files(output_directory).items()
