"""Lists and safely extracts the files of a directory, zip archive or tar archive."""

import errno
import lzma
import posixpath
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from onnxsmith.common import limits
from onnxsmith.common.charsets import replace_surrogates
from onnxsmith.common.errors import ErrorCode, InputError

# `zipfile` raises RuntimeError for an encrypted member or an unsupported compression method.
CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
)
# The OS errors that the content of an archive causes. Decompressors raise OSError without errno.
_CAUSE_BY_ERRNO = {
    None: "",
    errno.EEXIST: "two members have the same name",
    errno.EINVAL: "its central directory is corrupt",
    errno.ENAMETOOLONG: "a member name is too long",
    errno.ENOTDIR: "two members have the same name",
}

_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
_ZIP_SIGNATURE_BYTES = 4
# gzip, bzip2 and xz.
_COMPRESSION_SIGNATURES = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_TAR_SIGNATURE = b"ustar"
_TAR_SIGNATURE_OFFSET = 257
_ZIP_UTF8_FLAG = 0x800
# The upper 16 bits of a zip member's `external_attr` are its Unix file mode.
_ZIP_MODE_SHIFT = 16

_SYSTEM_FILE_NAMES = frozenset({"thumbs.db", "desktop.ini", "__pycache__"})
_MAX_PATH_DEPTH = 100
_MAX_LINK_DEPTH = 8
_MAX_LINK_TARGET_BYTES = 4096
_READ_CHUNK_BYTES = 1 << 20


class _Member(NamedTuple):
    name: str
    size_bytes: int = 0
    stream: IO[bytes] | None = None
    # Relative to the root of the archive. None unless the member is a link.
    link_target: str | None = None
    # Also set for devices and FIFOs, which are skipped like directories.
    is_directory: bool = False


class _Link(NamedTuple):
    name: str
    path: Path
    target: str


def is_archive(path: Path) -> bool:
    """Return whether `path` starts with the signature of a zip, tar or compressed file."""
    # `zipfile.is_zipfile` would also accept a model whose weights contain a zip signature.
    with path.open("rb") as file:
        header = file.read(_TAR_SIGNATURE_OFFSET + len(_TAR_SIGNATURE))
    if header.startswith(_ZIP_SIGNATURES + _COMPRESSION_SIGNATURES):
        return True
    return header[_TAR_SIGNATURE_OFFSET:] == _TAR_SIGNATURE


def is_visible(relative_path: str) -> bool:
    """Return whether `relative_path` is neither hidden nor operating system metadata."""
    parts = [part.lower() for part in relative_path.split("/") if part not in ("", ".")]
    return not any(
        part.startswith((".", "__macosx")) or part in _SYSTEM_FILE_NAMES for part in parts
    )


def list_visible_files(directory: Path) -> list[Path]:
    """List the files under `directory` in sorted order, following symbolic links."""
    files: list[Path] = []
    # Each directory with the resolved paths of its ancestors, to detect link cycles.
    pending = [(directory, {directory.resolve(), *directory.resolve().parents})]
    directory_count = 0
    while pending:
        current_directory, ancestors = pending.pop()
        try:
            for path in current_directory.iterdir():
                if not is_visible(path.name):
                    continue
                mode = path.stat().st_mode
                if stat.S_ISREG(mode):
                    files.append(path)
                elif stat.S_ISDIR(mode):
                    resolved_path = path.resolve()
                    if resolved_path not in ancestors:
                        pending.append((path, ancestors | {resolved_path}))
                        directory_count += 1
                entry_count = max(len(files), directory_count)
                limits.FILE_COUNT.check_amount(entry_count, f"'{directory.name}' contains")
        except OSError as error:
            message = f"Cannot read '{error.filename}': {error.strerror}."
            hint = "Check its permissions and, if it is a symbolic link, its target."
            raise InputError(ErrorCode.BAD_ARCHIVE, message, hint) from None
    return sorted(files)


def open_zip(path: Path) -> zipfile.ZipFile:
    """Open a zip file, and raise `BadZipFile` unless its first member is at offset 0."""
    zip_file = zipfile.ZipFile(path)
    # In a truncated zip, `zipfile` finds the central directory of a nested zip, such as an .npz.
    offsets = (info.header_offset for info in zip_file.infolist())
    if min(offsets, default=zip_file.start_dir) != 0:
        zip_file.close()
        raise zipfile.BadZipFile("it is truncated")
    return zip_file


def list_member_names(archive: Path) -> list[str]:
    """List the visible files in `archive` without extracting them."""
    names = []
    total_bytes = 0
    with _translate_archive_errors(archive):
        for member_count, member in enumerate(_iter_members(archive), 1):
            total_bytes += member.size_bytes
            _check_limits(archive, member_count, total_bytes)
            if not member.is_directory and is_visible(member.name):
                names.append(member.name)
    return names


def extract_archive(archive: Path, directory: Path) -> Path:
    """Extract `archive` into the new `directory` as regular files, and return `directory`.

    Raises:
        InputError: The archive is corrupt, exceeds a limit, or has a member or link that points
            outside `directory`.
    """
    directory.mkdir(parents=True)
    total_bytes = 0
    links = []
    with _translate_archive_errors(archive):
        for member_count, member in enumerate(_iter_members(archive), 1):
            total_bytes += member.size_bytes
            _check_limits(archive, member_count, total_bytes)
            if member.is_directory:
                continue
            path = resolve_inside(directory, member.name)
            if path is None:
                raise _create_traversal_error(archive, member.name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if member.link_target is not None:
                links.append(_Link(member.name, path, member.link_target))
            elif member.stream:
                with path.open("xb") as file:
                    shutil.copyfileobj(member.stream, file)
        _resolve_links(archive, directory, links, total_bytes)
    return directory


def resolve_inside(directory: Path, relative_path: str) -> Path | None:
    """Join the untrusted `relative_path` to `directory`, or return None if it would escape."""
    parts = PurePosixPath(relative_path.replace("\\", "/")).parts
    path = directory.joinpath(*parts)
    if not parts or len(parts) > _MAX_PATH_DEPTH or parts[0].startswith("/"):
        return None
    if ".." in parts or "\0" in relative_path or not path.is_relative_to(directory):
        return None
    return path


@contextmanager
def _translate_archive_errors(archive: Path) -> Iterator[None]:
    try:
        yield
    except (*CORRUPTION_ERRORS, ValueError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in _CAUSE_BY_ERRNO:
            raise  # not caused by the archive: a full disk, for example
        cause = _CAUSE_BY_ERRNO.get(getattr(error, "errno", None)) or str(error)
        first_line = (cause or "it is truncated").splitlines()[0].rstrip(":")
        message = f"Cannot extract '{archive.name}': {first_line}."
        hint = "Recreate it as an unencrypted zip or tar.gz, and upload the whole file."
        raise InputError(ErrorCode.BAD_ARCHIVE, message, hint) from None


def _resolve_links(archive: Path, directory: Path, links: list[_Link], total_bytes: int) -> None:
    """Replace each of `links` by hard links to extracted files, so that none can escape."""
    pending: dict[Path, Path] = {}
    for link in links:
        target = resolve_inside(directory, posixpath.normpath(link.target))
        if target is None:
            raise _create_traversal_error(archive, link.name)
        if is_visible(link.name) and not link.path.is_relative_to(target):
            pending[link.path] = target
    link_count = 0
    for _ in range(_MAX_LINK_DEPTH):
        # A directory is linked only after the links inside it are resolved.
        incomplete_directories = {parent for link_path in pending for parent in link_path.parents}
        for link_path, target in list(pending.items()):
            if target in incomplete_directories or not target.exists():
                continue
            files = list_visible_files(target) if target.is_dir() else [target]
            for file in files:
                link_count += 1
                total_bytes += file.stat().st_size
                _check_limits(archive, link_count, total_bytes)
                destination = link_path / file.relative_to(target)
                destination.parent.mkdir(parents=True, exist_ok=True)
                destination.hardlink_to(file)
            del pending[link_path]
    if pending:
        name = next(iter(pending)).relative_to(directory).as_posix()
        message = f"The target of the link '{name}' in '{archive.name}' is missing or circular."
        hint = "Recreate the archive with links dereferenced (tar -h)."
        raise InputError(ErrorCode.BAD_ARCHIVE, message, hint)


def _check_limits(archive: Path, member_count: int, total_bytes: int) -> None:
    limits.FILE_COUNT.check_amount(member_count, f"'{archive.name}' contains")
    limits.UNPACKED_SIZE.check_amount(total_bytes, f"'{archive.name}' unpacks to")


def _create_traversal_error(archive: Path, member_name: str) -> InputError:
    message = f"The member '{member_name}' of '{archive.name}' points outside the archive."
    hint = "Recreate the archive with relative paths and with links dereferenced (tar -h)."
    return InputError(ErrorCode.BAD_ARCHIVE, message, hint)


def _iter_members(archive: Path) -> Iterator[_Member]:
    with archive.open("rb") as file:
        is_zip = file.read(_ZIP_SIGNATURE_BYTES) in _ZIP_SIGNATURES
    return _iter_zip_members(archive) if is_zip else _iter_tar_members(archive)


def _iter_zip_members(archive: Path) -> Iterator[_Member]:
    with open_zip(archive) as zip_file:
        infos = zip_file.infolist()
        _check_limits(archive, len(infos), sum(info.file_size for info in infos))
        for info in infos:
            name = info.filename
            if name.endswith(("/", "\\")):
                continue
            if not info.flag_bits & _ZIP_UTF8_FLAG:  # macOS writes UTF-8 without setting the flag
                with suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            with zip_file.open(info) as stream:
                if stat.S_ISLNK(info.external_attr >> _ZIP_MODE_SHIFT):
                    target = stream.read(_MAX_LINK_TARGET_BYTES).decode()
                    yield _Member(name, link_target=_join_symlink_target(name, target))
                else:
                    yield _Member(name, info.file_size, stream)


def _iter_tar_members(archive: Path) -> Iterator[_Member]:
    with tarfile.open(archive) as tar_file:
        for info in tar_file:
            name = replace_surrogates(info.name)
            target = replace_surrogates(info.linkname)
            if info.isfile():
                yield _Member(name, info.size, tar_file.extractfile(info))
            elif info.issym():
                yield _Member(name, link_target=_join_symlink_target(name, target))
            elif info.islnk():
                yield _Member(name, link_target=target)
            else:
                yield _Member(name, info.size, is_directory=True)
        _check_tar_end(archive, tar_file)


def _check_tar_end(archive: Path, tar_file: tarfile.TarFile) -> None:
    """Check that only the end marker and padding follow the last member.

    `tarfile` stops without an error at a truncated or invalid header, and skips the checksum.
    """
    stream = tar_file.fileobj
    if stream.tell() < tar_file.offset + tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it is truncated")
    while chunk := stream.read(_READ_CHUNK_BYTES):
        limits.UNPACKED_SIZE.check_amount(stream.tell(), f"'{archive.name}' unpacks to")
        if chunk.strip(b"\0"):
            raise tarfile.ReadError("it has a corrupt header, or data after its end marker")


def _join_symlink_target(link_name: str, target: str) -> str:
    """Convert `target` from relative to the link's directory to relative to the archive root."""
    return posixpath.join(posixpath.dirname(link_name), target)
