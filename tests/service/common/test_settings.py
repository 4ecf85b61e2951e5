from onnxsmith.common import limits
from onnxsmith_service.common.settings import Settings
from service.harness import REPOSITORY_ROOT


def test_deployment_page_documents_every_setting():
    page = (REPOSITORY_ROOT / "docs/deployment.md").read_text(encoding="utf-8")
    names = [name.upper() for name in Settings.model_fields]
    names += [variable.removeprefix("ONNXSMITH_") for variable in limits.VARIABLES]
    assert [name for name in names if f"`{name}`" not in page] == []
