import functools
import io
import json
import math
import sys
from html.parser import HTMLParser

import torch
from torch import nn

import faithful_ops
from faithful_ops.diagnose import CheckReport, Finding, Place, Run, Step, VerifyReport
from tests.diagnose import models
from tests.diagnose.models import line_of

HOSTILE = '<img src=x onerror="alert(1)">[bold]é\x1b[2J'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@functools.cache
def failed():
    return faithful_ops.verify(*models.epsilon(), only=[])


def test_the_text_names_the_op_and_the_line():
    assert "aten::add.Tensor at " in str(failed()).splitlines()[1]
    assert f"{line_of('epsilon')} in middle.suspect" in str(failed())
    assert "float32[2, 50, 8]" in str(failed())


def test_the_terminal_says_each_thing_once():
    lines = str(failed()).splitlines()
    assert [line.split()[0] for line in lines[:4]] == ["verify", "First", "It", "What"]
    for words in ("aten::add.Tensor", line_of("epsilon"), "float32[2, 50, 8]", "What to do"):
        assert str(failed()).count(words) == 1
    runs = tuple(Run(name, "CPU", on, (), "no kernel for Cos", False) for name in "ab" for on in (True, False))
    assert str(VerifyReport("Net", False, (), runs)).count("no kernel for Cos") == 1
    problems = tuple(
        Finding("translation", op, "no translation", "Write it anew.", 1, ()) for op in ("aten::a", "aten::b")
    )
    assert str(CheckReport("Net", False, (), "CPU", problems, ())).count("Write it anew") == 1


def test_json_is_strict():
    model = models.Apply(lambda x: x / (x.abs() + 1e-8))
    report = faithful_ops.verify(model, torch.zeros(3), only=[])
    data = json.loads(report.to_json(), parse_constant=lambda name: 1 / 0)
    assert data["ok"] is False
    assert data["runs"][0]["outputs"][0]["errors"]["nan_mismatches"] == 3
    assert (data["fault"]["op"], float(data["fault"]["error"])) == ("aten::add.Tensor", math.inf)


def test_the_page_plots_each_op_and_fetches_nothing():
    page = Page(failed().to_html())
    dots = [attributes for tag, attributes in page.tags if tag == "circle" and attributes["class"] != "noise"]
    assert len(dots) == len(failed().steps)
    assert min(dots, key=lambda dot: float(dot["cy"]))["class"] == "bad"
    assert not [tag for tag, attributes in page.tags if tag == "script" or {"src", "href"} & set(attributes)]
    assert "<svg" in failed()._repr_html_()
    assert "<html" not in failed()._repr_html_()


def test_names_from_the_model_stay_text():
    step = Step(HOSTILE, Place(HOSTILE, f"/{HOSTILE}.py:1"), math.inf, 0.0, HOSTILE)
    report = VerifyReport(HOSTILE, False, (HOSTILE,), fault=step, steps=(step, Step(HOSTILE, step.place, 1, 0, "x")))
    page = Page(report.to_html())
    assert "img" not in [tag for tag, _ in page.tags]
    assert HOSTILE in page.text
    assert "[bold]é\\x1b[2J" in str(report)
    assert "\x1b" not in str(report)


def test_progress_shows_on_a_terminal_only(capfd, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    faithful_ops.verify(nn.ReLU(), torch.ones(2))
    assert capfd.readouterr() == ("", "")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    faithful_ops.verify(nn.ReLU(), torch.ones(2))
    assert "Running the file" in terminal.getvalue()
