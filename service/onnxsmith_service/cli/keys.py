"""The `keys` commands. They open the database directly, so they run on the server's machine."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from onnxsmith_service.cli import options
from onnxsmith_service.cli.display import print_table

if TYPE_CHECKING:
    from onnxsmith_service.storage import Store

app = Typer(help="Manage API keys, on the server's machine.", no_args_is_help=True)


@app.command("create")
def create_key(
    *,
    project_name: Annotated[
        str, Option("--project", help="The only project that the key can access.")
    ] = "default",
    key_name: Annotated[
        str | None, Option("--name", help="A description of the key's owner or purpose.")
    ] = None,
    data_directory: options.DataDirectory = None,
) -> None:
    """Create and print an API key. Only its hash is stored."""
    from onnxsmith_service.storage import keys

    print(keys.create_key(_open_store(data_directory), project_name, key_name))


@app.command("list")
def list_keys(*, data_directory: options.DataDirectory = None) -> None:
    """List the API keys by id."""
    from onnxsmith_service.storage import keys

    columns = ("id", "project", "name", "created_at", "revoked_at")
    key_records = keys.list_keys(_open_store(data_directory))
    rows = [[record[column] for column in columns] for record in key_records]
    print_table(["ID", "PROJECT", "NAME", "CREATED", "REVOKED"], rows)


@app.command("revoke")
def revoke_key(
    key_or_id: Annotated[str, Argument(metavar="KEY", help="The key's id, or the key itself.")],
    *,
    data_directory: options.DataDirectory = None,
) -> None:
    """Revoke an API key, with immediate effect."""
    from onnxsmith_service.storage import keys

    key_id = keys.revoke_key(_open_store(data_directory), key_or_id)
    print(f"Revoked {key_id}")


def _open_store(data_directory: Path | None) -> Store:
    from onnxsmith_service.common.settings import load_settings
    from onnxsmith_service.server.supervisor import open_store

    settings = load_settings(data=data_directory)
    if not settings.database_url and not (settings.data / "onnxsmith.db").exists():
        print(
            f"The directory '{settings.data}' has no database yet; check --data.", file=sys.stderr
        )
    return open_store(settings)
