from html.parser import HTMLParser
from pathlib import Path

from autotune.records.folder import Records
from compiler.heuristics.problem import HOST
from tests.autotune.made_up import record

NAME = "=<script>alert('$x^$')</script><img src=x>&amp;{{ 7 * 7 }}"


class Page(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.sources, self.rows, self.text = [], [], [], ""
        self.feed(Path("results/report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]
        self.rows += [[]] * (tag == "tr")

    def handle_data(self, data):
        self.text += data
        if self.lasttag == "td" and data.strip():
            self.rows[-1].append(data)


def test_the_report_has_each_figure_and_names_stay_text(autotune):
    record(Path("results"), workload=NAME)
    records = Records(Path("results"), HOST)
    for name, ours, eager in ((NAME, 10.0, 20.0), ("other", 40.0, 320.0)):
        times = {"limit": "copy", "limit_us": 10.0, "fusetune_us": ours, "eager_us": eager}
        records.update_table("bench", "workload", {"workload": name, **times})
    winner = {"problem": "p", "workload": NAME, "trials": 5, "default_us": 13.0, "best_us": 10.0}
    winner |= {"gain": 1.3, "scheduler": "pointwise", "params": {"block": 64}}
    records.update_table("winners", "problem", winner)
    autotune("learn")
    assert autotune("report", "--json")[:2] == (0, {"report": "results/report.html"})

    page = Page()
    assert ["fusetune", "2", "2.00", "1.00"] in page.rows
    assert ["eager", "2", "8.00", "4.00"] in page.rows
    assert [NAME, "10.0", "20.0", "10.0", "copy"] in page.rows
    assert [NAME, "5", "13.00", "10.00", "1.30", "pointwise: block=64"] in page.rows
    assert ["pointwise", "block", "24", "30.0", "30.0"] in page.rows
    assert ["the rule", "30.0", "30.0"] in page.rows
    assert "if changes > 0" in page.text
    assert "script" not in page.tags
    assert [source[:15] for source in page.sources] == ["data:image/png;"] * 3


def test_a_folder_with_no_records_gets_a_page_that_says_so(autotune):
    assert autotune("report")[0] == 0
    assert "no records" in Page().text


def test_a_folder_with_only_whole_models_is_reported_and_merged(autotune):
    step = {"workload": NAME, "inputs": "small", "fusetune_ms": 4, "inductor_ms": 5, "speed": 1.25}
    Records(Path("elsewhere"), HOST).update_table("models", "workload", step)
    assert autotune("merge", "elsewhere")[0] == autotune("report")[0] == 0
    assert [NAME, "small", "4.00", "5.00", "1.25"] in Page().rows
