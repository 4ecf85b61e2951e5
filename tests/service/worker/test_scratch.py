from onnxsmith_service.schemas.fields import generate_id
from onnxsmith_service.worker.scratch import delete_orphaned_directories


def test_delete_orphaned_directories_preserves_user_directories(tmp_path):
    process_ids = {generate_id("worker"), generate_id("server")}
    for name in (*process_ids, "notes", "worker_notes"):
        (tmp_path / name).mkdir()
    (tmp_path / "notes.lock").touch()
    assert set(delete_orphaned_directories(tmp_path)) == process_ids
    assert {path.name for path in tmp_path.iterdir()} == {"notes", "notes.lock", "worker_notes"}
