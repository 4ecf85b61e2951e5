import io
import shutil
import stat
import tarfile
import zipfile
from contextlib import suppress

import numpy as np
import pytest

from onnxsmith.common.archives import extract_archive
from onnxsmith.common.errors import InputError
from worker.assertions import raises_input_error

ORIGINAL_CONTENT = b"original"


@pytest.fixture(params=["a.zip", "a.tgz"])
def archive(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def outside_file(tmp_path):
    """Return a file next to `output_directory`, which extraction must not modify."""
    path = tmp_path / "secret"
    path.write_bytes(ORIGINAL_CONTENT)
    return path


def write_archive(path, files=(), links=()):
    """Write a zip or a tar, depending on the suffix of `path`, without normalizing names."""
    if path.suffix == ".zip":
        write_zip(path, dict(files), dict(links))
    else:
        write_tar(path, dict(files), dict(links))


def write_zip(path, files, links):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as zip_file:
        for name, target in links.items():
            info = zipfile.ZipInfo(name)
            info.external_attr = stat.S_IFLNK << 16
            zip_file.writestr(info, target)
        for name, data in files.items():
            zip_file.writestr(name, data)


def write_tar(path, files, links):
    with tarfile.open(path, "w:gz") as tar_file:
        for name, target in links.items():
            info = tarfile.TarInfo(name)
            info.type = tarfile.SYMTYPE
            info.linkname = target
            tar_file.addfile(info)
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar_file.addfile(info, io.BytesIO(data))


@pytest.mark.parametrize("name", ["../secret", "a/../../secret", "..\\secret", "{absolute_path}"])
def test_extract_archive_rejects_member_outside_directory(
    archive, output_directory, outside_file, name
):
    write_archive(archive, {name.format(absolute_path=outside_file): b"new"})
    with raises_input_error("bad_archive", "outside"):
        extract_archive(archive, output_directory)
    assert outside_file.read_bytes() == ORIGINAL_CONTENT


@pytest.mark.parametrize("target", ["../secret", "{absolute_path}", ".."])
def test_extract_archive_rejects_link_outside_directory(
    archive, output_directory, outside_file, target
):
    write_archive(archive, links={"link": target.format(absolute_path=outside_file)})
    with raises_input_error("bad_archive", "'link'", "outside"):
        extract_archive(archive, output_directory)


def test_extract_archive_does_not_write_through_link(archive, output_directory, outside_file):
    write_archive(archive, {"parent/secret": b"new"}, links={"parent": ".."})
    with raises_input_error("bad_archive"):
        extract_archive(archive, output_directory)
    assert outside_file.read_bytes() == ORIGINAL_CONTENT


def test_extract_archive_converts_internal_link_to_file(archive, output_directory):
    write_archive(archive, {"blobs/1": b"one"}, links={"set/a": "../blobs/1"})
    path = extract_archive(archive, output_directory) / "set/a"
    assert path.read_bytes() == b"one"
    assert not path.is_symlink()


@pytest.mark.parametrize(
    ("variable", "files", "maximum"),
    [
        ("ONNXSMITH_MAX_UNPACKED_MB", {"zeros": bytes(3_000_000)}, "2 MB"),
        ("ONNXSMITH_MAX_UNPACKED_FILES", dict.fromkeys("abc", b""), "2 files"),
    ],
)
def test_extract_archive_writes_no_data_when_over_limit(
    archive, output_directory, monkeypatch, variable, files, maximum
):
    monkeypatch.setenv(variable, "2")
    write_archive(archive, files)
    with raises_input_error("over_limit", archive.name, maximum, variable):
        extract_archive(archive, output_directory)
    assert sum(path.stat().st_size for path in output_directory.iterdir()) == 0


def test_extract_archive_counts_links_toward_size_limit(archive, output_directory, monkeypatch):
    monkeypatch.setenv("ONNXSMITH_MAX_UNPACKED_MB", "2")
    write_archive(archive, {"f": bytes(900_000)}, links=dict.fromkeys("ab", "f"))
    with raises_input_error("over_limit", archive.name, "ONNXSMITH_MAX_UNPACKED_MB"):
        extract_archive(archive, output_directory)


def test_extract_archive_rejects_truncated_archive(archive, output_directory):
    write_archive(archive, {"a": np.random.default_rng(0).bytes(9000)})
    archive.write_bytes(archive.read_bytes()[:5000])
    with raises_input_error("bad_archive", archive.name, "whole file"):
        extract_archive(archive, output_directory)


@pytest.mark.parametrize("archive_format", ["zip", "tar", "gztar"])
def test_extract_archive_never_returns_subset_when_truncated(tmp_path, archive_format):
    source_directory = tmp_path / "source"
    source_directory.mkdir()
    for index in range(4):
        np.savez(source_directory / f"{index}.npz", x=np.full((1, 3), float(index)))
    path = tmp_path / "samples"
    if archive_format == "zip":  # uncompressed, so that the nested central directories are visible
        with zipfile.ZipFile(path, "w") as zip_file:
            for file in source_directory.iterdir():
                zip_file.write(file, file.name)
    else:
        shutil.move(shutil.make_archive(path, archive_format, source_directory), path)
    data = path.read_bytes()
    file_counts = set()
    for length in [*range(128, len(data), 128), len(data)]:
        path.write_bytes(data[:length])
        with suppress(InputError):
            directory = extract_archive(path, tmp_path / str(length))
            file_counts.add(len(list(directory.iterdir())))
    assert file_counts == {4}


def test_extract_archive_decodes_latin_1_member_name(tmp_path, output_directory):
    path = tmp_path / "a.tar"
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT, encoding="latin-1") as tar_file:
        tar_file.addfile(tarfile.TarInfo("modèle.onnx"), io.BytesIO())
    extract_archive(path, output_directory)
    assert [file.name for file in output_directory.iterdir()] == ["modèle.onnx"]
