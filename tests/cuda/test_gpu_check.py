"""`make bench-gpu` itself, with steps that need no GPU."""

from tests.helpers import ROOT
from tools import gpu_check
from tools.gpu_check import Step


def test_each_verdict_and_a_report_that_is_written_as_it_goes(tmp_path):
    report = tmp_path / "report.md"
    steps = [
        Step("beside", ["-c", "print('PASS')"], 60, "PASS", is_background=True),
        Step("wrong", ["-c", "print('3 passed'); raise SystemExit(1)"], 60, "passed"),
        Step("skipped", ["-c", "print('3 skipped')"], 60, "passed"),
        Step("stuck", ["-c", "import time; time.sleep(600)"], 0.2),
        Step(
            "reads",
            ["-c", f"print(open({str(report)!r}).read().count('## '))"],
            60,
            "^5$",
            False,
            True,
        ),
    ]
    assert not gpu_check.run(steps, report)
    assert report.read_text().splitlines()[-5:] == [
        "- PASS: beside",
        "- FAIL: wrong",
        "- FAIL: skipped",
        "- OUT OF TIME: stuck",
        "- PASS: reads",
    ]
    assert gpu_check.run(steps[:1], report) and not gpu_check.run(steps[:1], report, seconds=0)


def test_every_test_that_can_run_on_hardware_is_in_a_step():
    named = {word for step in gpu_check.STEPS for word in step.arguments if word.endswith(".py")}
    marks = "on_hardware" + "(", "(back" + "end, ", "(back" + "end)"
    wanted = {
        str(path.relative_to(ROOT))
        for path in (ROOT / "tests").rglob("test_*.py")
        if any(mark in path.read_text() for mark in marks) and "quantisation" not in path.name
    }
    assert named == wanted
