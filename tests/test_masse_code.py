"""The example that adds two habits of Masse et al.'s code to a strategy."""

import pytest
from support import REPOSITORY, learner_of, train


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "examples")


def test_only_the_output_biases_stay_at_zero():
    learner = learner_of("xdg+si+masse_code:FixedBiases")
    train(learner, 2)
    zero = [name for name, p in learner.run.model.named_parameters() if not p.any()]
    assert zero == ["network.layers.output.bias"]


def test_the_clip_shortens_only_updates_longer_than_one():
    def norms(strategy):
        learner = learner_of(strategy, settings={"steps": 1, "learning_rate": 0.1})
        return [float(d.norm()) for d in train(learner, 1).traces[0].displacement.values()]

    free = norms("finetune")
    assert min(free) < 1 < max(free)
    assert norms("masse_code:Clipped") == pytest.approx([min(n, 1) for n in free])
