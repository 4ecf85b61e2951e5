from onnxsmith.reporting.summary import format_headline
from onnxsmith.schemas.report import Gate


def test_format_headline_omits_failed_require_gates(report):
    expected = format_headline(report, is_lossy=True)
    assert report.summary.plan in expected
    report.gates.append(Gate(name="min_speedup", passed=False, detail="Too slow."))
    assert format_headline(report, is_lossy=True) == expected


def test_format_headline_names_target_when_verification_on_it_fails(report):
    report.gates.append(Gate(name="right_on_target", passed=False, detail="Too inaccurate."))
    headline = format_headline(report, is_lossy=True)
    assert f"'{report.spec.target}'" in headline
    assert report.summary.plan not in headline
