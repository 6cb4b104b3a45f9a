"""A slice of the random programs and of the sweep at other sizes, and that both can see a fault."""

import torch

from tools.programs.judging import GUARDED, shrunk, verdicts
from tools.programs.program import Program, Step, drawn
from tools.sweep import sizes
from tools.sweep.samples import Key
from tools.sweep.verdicts import MATCH, REFUSED, WRONG


def test_a_seed_gives_one_program():
    assert drawn(5) == drawn(5) != drawn(6)
    assert all(3 <= len(drawn(seed).steps) <= 10 for seed in range(20))


def test_random_programs_match_eager():
    programs = [drawn(seed) for seed in range(20)]
    found = zip(programs, verdicts(programs), strict=True)
    # torch 2.7 and 2.8 fail to export one of them, and assume too much of another.
    allowed = (MATCH, GUARDED, REFUSED, sizes.STOPS) if torch.__version__ < "2.9" else (MATCH, GUARDED)
    assert not [f"{why}\n{program}" for program, (kind, why) in found if kind not in allowed]


def test_a_wrong_program_is_found_and_shrunk():
    steps = Step("v1", "v0 + 1"), Step("v2", "v1.mean(0)", rounds=True), Step("v3", "v2 * 2")
    program = Program(0, ((torch.float32, (5,)),), steps)
    (verdict,) = verdicts([program], stock=True)
    assert verdict.kind == WRONG
    assert [step.text for step in shrunk(program, verdict, stock=True)[0].steps] == ["v0.mean(0)"]


def test_the_sweep_at_other_sizes():
    names = "nn.functional.adaptive_avg_pool1d", "mean", "unbind"
    keys = [Key(name, torch.float32, sizes.chosen_samples(name, torch.float32)[0]) for name in names]
    assert [verdict.kind for verdict in sizes.run_resized(keys, stock=True).values()] == [WRONG] * 3
    ours = sizes.run_resized(keys, stock=False).values()
    assert [verdict.kind for verdict in ours] == [MATCH, MATCH, sizes.MUST_STOP]
