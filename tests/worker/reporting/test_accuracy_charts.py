from xml.etree import ElementTree

from onnxsmith.reporting.accuracy_charts import render_trade_off_charts
from onnxsmith.schemas.report import Candidate


def parse_percent(text):
    return float(text.removesuffix("%"))


def test_trade_off_charts_position_plans_relative_to_budget_line(report):
    report.candidates = [
        Candidate(plan="full", sqnr_db=12, within_budget=False, size_bytes=25, speedup=3),
        Candidate(plan="mixed", sqnr_db=24, within_budget=True, size_bytes=40, speedup=2),
        Candidate(plan="float", sqnr_db=200, within_budget=True, size_bytes=99, speedup=1),
    ]
    report.candidates[1].chosen = True
    speedup_chart, size_chart = map(ElementTree.fromstring, render_trade_off_charts(report))
    for chart, expected_order in (
        (speedup_chart, ["float", "mixed", "full"]),
        (size_chart, ["full", "mixed", "float"]),
    ):
        markers = {
            marker.findtext("title").split(":")[0]: marker for marker in chart.iter("circle")
        }
        x = {plan: parse_percent(marker.get("cx")) for plan, marker in markers.items()}
        y = {plan: parse_percent(marker.get("cy")) for plan, marker in markers.items()}
        budget_y = parse_percent(chart.find("line[@class='budget']").get("y1"))
        assert sorted(x, key=x.get) == expected_order
        assert y["float"] < y["mixed"] < budget_y < y["full"]
        assert markers["mixed"].get("class") == "chosen"


def test_trade_off_charts_include_lossless_plan_without_sqnr(report):
    report.candidates = [
        Candidate(plan="lossless", sqnr_db=None, within_budget=True, size_bytes=99),
        Candidate(plan="int8", sqnr_db=30, within_budget=True, size_bytes=25, chosen=True),
    ]
    (chart,) = render_trade_off_charts(report)
    assert len(ElementTree.fromstring(chart).findall("circle")) == 2
    assert "lossless, off the scale" in chart
