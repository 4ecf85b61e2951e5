from xml.etree import ElementTree

from onnxsmith.reporting import render_junit
from onnxsmith.schemas.report import Gate


def test_junit_fails_violations_and_skips_uncompared_outputs(report):
    output = report.accuracy.outputs[0]
    report.accuracy.outputs += [
        output.model_copy(update={"name": "inaccurate", "misses": ["'inaccurate' has 3 dB"]}),
        output.model_copy(update={"name": "random", "not_compared": "It is nondeterministic."}),
    ]
    report.gates.append(Gate(name="min_speedup", passed=False, detail="Too slow."))
    suite = ElementTree.fromstring(render_junit(report)).find("testsuite")
    result_tags = {test_case.get("name"): test_case[0].tag for test_case in suite.iter("testcase")}
    assert result_tags == {
        "layer/y": "system-out",
        "inaccurate": "failure",
        "random": "skipped",
        "max_size_mb": "system-out",
        "min_speedup": "failure",
    }
    assert (suite.get("failures"), suite.get("skipped")) == ("2", "1")
    assert suite.get("tests") == str(len(suite.findall("testcase")))
