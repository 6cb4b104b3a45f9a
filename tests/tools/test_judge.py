"""A slice of `python -m tools.judge`: each kind of fault in one model."""

import pytest

from tools.judge.faults import FAULTS
from tools.judge.trials import Subject


@pytest.mark.parametrize(
    ("name", "fault"),
    list(zip(("u_net", "detector", "density", "perceptron", "graph_network", "decoder"), FAULTS, strict=True)),
)
def test_planted_faults_are_caught_and_located_and_the_untouched_file_holds(name, fault):
    subject = Subject(name)
    next(subject.untouched()).raise_on_failure()
    large = [trial for trial in subject.trials([fault], 2) if trial.moved > 10]
    assert large
    assert [trial for trial in large if not (trial.caught and trial.located)] == []
