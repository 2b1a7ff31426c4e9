"""What each method promises beyond the common contract."""

import copy
import itertools

import pytest
import torch
from support import Recorder, learner_of, same, train, weights, write_omniglot
from torch.nn.functional import cross_entropy

import clbench
from clbench import Refused
from clbench.config.card import card_of
from clbench.engine.plan import Choice
from clbench_scenarios.cognitive.reinforced import choose, play
from clbench_strategies import progress_compress

BIAS = "network.layers.output.bias"


@pytest.fixture(params=["mlp", "convolutional"])
def build(request, tmp_path):
    """Make a learner on either network."""
    if request.param == "mlp":
        return lambda strategy, **settings: learner_of(
            strategy, settings={"dropout": 0.2} | settings
        )
    data, tiny = write_omniglot(tmp_path), {"steps": 3, "channels": 8, "batch_size": 8}
    return lambda strategy, **settings: learner_of(
        strategy, "omniglot50", tiny | settings, data_dir=data
    )


def part(tensors, prefix):
    return {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def test_each_phase_of_progress_and_compress_moves_only_its_own_column(build):
    learner, states = build("progress-compress", **{"progress-compress.examples": 8}), []

    class Snapshots(Recorder):
        def stepped(self, step):
            states.append((step.phase.name, weights(learner)))

    states.append(("", weights(learner)))
    sizes = []
    for _ in range(3):
        learner.learn(Snapshots())
        sizes.append((sum(w.numel() for w in weights(learner).values()), learner.kept_bytes()))
    for (_, before), (phase, after) in itertools.pairwise(states):
        for column, trains_in in {
            "network.active": "progress",
            "network.knowledge": "compress",
        }.items():
            assert same(part(before, column), part(after, column)) == (phase != trains_in)
    assert len(set(sizes)) == 1
    adapters = part(states[0][1], "network.active.adapters")
    assert not any(torch.equal(w, states[-1][1][name]) for name, w in adapters.items())


@pytest.mark.parametrize("batch_size", [4, 400])
def test_the_teacher_stands_still_during_compression(build, monkeypatch, batch_size):
    settings = {"batch_size": batch_size, "steps": 4, "progress-compress.examples": 8}
    learner, targets = build("progress-compress", **settings), []
    usual = progress_compress.distillation
    monkeypatch.setattr(
        progress_compress, "distillation", lambda s, t, k: targets.append(t) or usual(s, t, k)
    )

    class Compare(Recorder):
        def phase_ended(self, phase, trace):
            self.teacher = copy.deepcopy(learner.run.model).eval()

        def stepped(self, step):
            if step.phase.name == "compress":
                torch.testing.assert_close(targets[-1], self.teacher(step.batch.x, 0, "progress"))

    learner.engine.setbacks["capture"] = Choice(False, "a replay wouldn't call the spy")
    learner.learn(Compare())
    assert len(targets) == 4


@pytest.mark.parametrize("strategy", ["progressive", "independent"])
def test_separate_columns_forget_exactly_nothing(build, strategy):
    learner = build(strategy)
    model, x = learner.run.model, learner.run.tasks[0].sample(5, torch.manual_seed(0), None).x

    def outputs():
        with clbench.inference(model):
            return [model(x, task) for task in range(3)]

    train(learner, 2)
    before = outputs()
    train(learner, 1)
    assert [torch.equal(a, b) for a, b in zip(before, outputs(), strict=True)] == [
        True,
        True,
        False,
    ]


def test_a_progressive_column_reads_the_earlier_ones(build):
    model = build("progressive").run.model.eval()
    x = build("finetune").run.tasks[0].sample(5, torch.manual_seed(0), None).x
    before = model(x, 2)
    next(model.network.columns[0].parameters()).data *= 2
    assert not torch.allclose(before, model(x, 2))


def test_progressive_is_refused_on_pmnist100_with_the_estimate(mnist_dir):
    with pytest.raises(Refused, match=r"needs about \d+ GB"):
        learner_of("progressive", "pmnist100")


def test_online_ewc_decays_and_normalises():
    learner = learner_of("online-ewc", settings={"online-ewc.gamma": 0.5})
    for expected in (1, 1.5, 1.75):
        train(learner, 1)
        importance = learner.strategies["online-ewc"].importance
        assert torch.cat([w.flatten() for w in importance.values()]).mean() == pytest.approx(
            expected
        )


def test_merged_anchors_give_the_gradient_of_one_penalty_per_task():
    learner = learner_of("ewc-multi")
    strategy, quadratics, total = learner.strategies["ewc-multi"], [], 0
    for _ in range(3):
        train(learner, 1)
        quadratics.append((strategy.importance[BIAS] - total, weights(learner)[BIAS]))
        total = strategy.importance[BIAS]
    probe = torch.randn(10).double()
    expected = sum(fisher * (probe - anchor) for fisher, anchor in quadratics)
    torch.testing.assert_close(total * (probe - strategy.anchor[BIAS]), expected)


@pytest.mark.parametrize("strategy", ["ewc-multi", "online-ewc"])
def test_no_strength_makes_sgd_diverge(strategy):
    learner = learner_of(
        strategy, settings={"optimizer": "sgd", f"{strategy}.strength": 1e12, "steps": 50}
    )
    assert train(learner, 2).traces[1].displacement[BIAS].abs().max() < 1e-9


@pytest.mark.parametrize("engine", ["auto", "reference"])
def test_an_implicit_step_takes_the_penalty_at_its_end(engine):
    class Stiff(clbench.Strategy):
        def terms(self, run, phase):
            ones = torch.ones(10).double()
            yield clbench.Penalty({BIAS: ones}, 20, {BIAS: ones}, implicit=True)

    settings = {"optimizer": "sgd", "learning_rate": 0.1, "steps": 1}
    free, held = (learner_of(s, settings=settings, engine=engine) for s in ("finetune", Stiff))
    by_the_task, moved = (train(one, 1).traces[0].displacement[BIAS] for one in (free, held))
    torch.testing.assert_close(moved, by_the_task - 0.1 * 2 * 20 * (weights(held)[BIAS] - 1))


def test_replay_weights_its_losses_and_uses_each_examples_own_gate():
    learner = learner_of("xdg+replay", settings={"replay.per_class": 1, "replay.batch_size": 9})
    train(learner, 2)
    run, stored = learner.run, learner.strategies["replay"].memory.take(torch.arange(20))
    phase = run.scenario.phase(run.tasks[2])
    (term,) = learner.strategies["replay"].terms(run, phase)
    drawn = torch.randint(20, (9,), generator=run.generator("replay"))
    assert set(stored.tasks[drawn].tolist()) == {0, 1}
    losses = [
        cross_entropy(run.model(stored.x[i, None], int(stored.tasks[i])), stored.y[i, None])
        for i in drawn
    ]
    assert term.task_weight == pytest.approx(1 / 3)
    torch.testing.assert_close(
        term.loss(clbench.Step(run.model, phase, 0, None)), 2 / 3 * sum(losses) / 9
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_agem_removes_only_what_opposes_the_stored_gradient(sign):
    learner = learner_of("agem")
    train(learner, 1)
    run, agem = learner.run, learner.strategies["agem"]
    phase, parameters = run.scenario.phase(run.tasks[1]), dict(run.model.named_parameters())
    loss = agem.stored_loss(run.model, phase, run.generator("agem"))
    stored = dict(zip(parameters, torch.autograd.grad(loss, [*parameters.values()]), strict=True))
    step = clbench.Step(
        run.model, phase, 0, None, gradients={k: sign * g for k, g in stored.items()}
    )
    next(agem.terms(run, phase)).gradients(step)
    expected = {name: max(sign, 0) * g for name, g in stored.items()}
    torch.testing.assert_close(step.gradients, expected, atol=1e-6, rtol=0)


def test_joint_spends_the_whole_budget_at_once_on_every_task(run):
    result = run("joint", settings={"steps": 60})
    assert result.record["timing"]["steps"] == 240
    assert result.matrix.loc[4].min() > 0.7
    assert result.metrics["forgetting"] == 0


@pytest.mark.parametrize("strategy", ["hat", "hat+si"])
def test_hat_never_moves_a_fully_protected_weight(build, strategy):
    learner = build(strategy)
    train(learner, 1)
    run, used = learner.run, {k: a == 1 for k, a in learner.strategies["hat"].used.items()}
    before, moved = weights(learner), train(learner, 1).traces[0].displacement
    for name, axes in run.model.axes.items():
        if axes and axes[0]:
            protected = used[axes[0].layer]
            if len(axes) > 1 and axes[1]:
                protected = protected[:, None] & used[axes[1].layer]
            assert protected.any()
            assert not moved[name][protected].any()
            assert moved[name].any()
    assert all(w.abs().max() <= 6 for name, w in before.items() if "embeddings" in name)


def test_a_hat_step_follows_the_papers_formulas():
    learner = learner_of("hat", settings={"steps": 3, "heads": "per-task"})
    train(learner, 1)
    model, hat, path = learner.run.model, learner.strategies["hat"], []
    free = {layer: 1 - used for layer, used in hat.used.items()}

    class Path(Recorder):
        def stepped(self, step):
            path.append((copy.deepcopy(weights(learner)), step.batch))

    learner.learn(Path())
    (before, _), (after, batch), s = path[0], path[1], (1 / 400 + 400) / 2
    model.load_state_dict(before)
    hat.attention.s.fill_(s)
    embeddings = hat.attention.embeddings
    claimed = sum((torch.sigmoid(s * embeddings[k][1]) * free[k]).sum() for k in free)
    loss = cross_entropy(model(batch.x, 1), batch.y) + 0.75 * claimed / sum(
        map(torch.sum, free.values())
    )
    e, w = embeddings["hidden1"], model.network.layers["hidden2"].weight
    for_e, for_w = torch.autograd.grad(loss, [e, w])
    for_e *= 400 / s * ((s * e).clamp(-50, 50).cosh() + 1) / (e.cosh() + 1)
    for_w *= free["hidden2"][:, None].maximum(free["hidden1"])
    torch.testing.assert_close(
        after["modulators.hat.embeddings.hidden1"], (e - 0.05 * for_e).clamp(-6, 6)
    )
    torch.testing.assert_close(after["network.layers.hidden2.weight"], w - 0.05 * for_w)


def test_omniglot_has_the_papers_size_and_disjoint_drawings(omniglot_dir):
    run = learner_of("finetune", "omniglot50", {"passes": 2}).run
    assert sum(parameter.numel() for parameter in run.model.parameters()) == 216_919
    assert list(run.order) == [*range(50)] * 2
    assert (
        run.scenario.curriculum(run.streams, omniglot_dir).fingerprint
        == card_of(type(run.scenario)).data
    )
    assert [sum(len(getattr(t, s)) for t in run.tasks) for s in ("train", "scored")] == [
        1623 * 12 * 21,
        1623 * 4,
    ]
    task = run.tasks[0]
    train_x, test_x = (
        torch.cat([b.x for b in task.batches(e)]).flatten(1) for e in (task.train, task.scored)
    )
    assert len(torch.cat([train_x, test_x]).unique(dim=0)) == len(train_x) + len(test_x)
    assert task.name != learner_of("finetune", "omniglot50", seed=1).run.tasks[0].name


def test_a_revisit_adds_a_row_and_no_column(run, tmp_path):
    settings = {"passes": 2, "steps": 2, "channels": 10}
    result = run("xdg+si", "omniglot50", settings, data_dir=write_omniglot(tmp_path))
    assert result.matrix.shape == (6, 3)
    assert result.matrix.loc[3:].notna().all(axis=None)


def test_rewards_of_trials_worked_by_hand():
    go, withhold = [8, 8, 8, 3, 3], [8] * 5
    cases = [
        (go, [0, 8, 8, 8, 3], [0, 0, 0, 0, 1], 4),  # The first step isn't scored.
        (go, [8, 8, 3, 3, 3], [0, 0, -1, 0, 0], 2),
        (go, [8, 8, 8, 2, 3], [0, 0, 0, -0.01, 0], 3),
        (go, [8] * 5, [0, 0, 0, 0, -1], 4),
        (withhold, [8] * 5, [0, 0, 0, 0, 1], 4),
        (withhold, [8, 8, 8, 8, 1], [0, 0, 0, 0, -1], 4),
    ]
    targets, actions, rewards, lengths = map(torch.tensor, zip(*cases, strict=True))
    found, playing = play(actions, clbench.Batch(None, targets, (torch.arange(5) > 0).expand(6, 5)))
    torch.testing.assert_close(found, rewards)
    assert torch.equal(playing.sum(1), lengths)


def test_actions_are_sampled_from_the_policy():
    torch.manual_seed(0)
    policy = torch.tensor([0.1, 0.6, 0.3])
    shares = (
        choose(policy.log().expand(200, 100, 3), torch.rand(200, 100)).flatten().bincount() / 20_000
    )
    torch.testing.assert_close(shares, policy, atol=0.01, rtol=0)


def test_the_actor_critic_loss_worked_by_hand():
    logits, values = (
        torch.zeros(1, 2, 2, requires_grad=True),
        torch.tensor([[0.25, 9.0]], requires_grad=True),
    )
    options = {"value_weight": 0.1, "entropy_weight": 0.01, "mask": torch.tensor([[True, False]])}
    loss = clbench.actor_critic_loss(
        logits, values, torch.tensor([[1, 0]]), torch.ones(1, 2), **options
    )
    assert loss.item() == pytest.approx((0.75 * 0.693147 + 0.1 * 0.75**2 / 2 - 0.01 * 0.693147) / 2)
    loss.backward()
    torch.testing.assert_close(values.grad, torch.tensor([[-0.1 * 0.75 / 2, 0]]))
    torch.testing.assert_close(logits.grad[0, 0], torch.tensor([0.75 / 4, -0.75 / 4]))


def test_cognitive_runs_record_both_accuracies_under_the_tasks_names(run):
    result = run("xdg+si", "cognitive20", {"steps": 2, "hidden": 10, "batch_size": 4}, tasks=2)
    assert list(result.measure("strict_accuracy")) == list(result.matrix) == ["Go", "RT Go"]
    task = learner_of("finetune", "cognitive20", {"trials": "paper"}).run.tasks[16]
    hasty = task.score(
        lambda x: x[..., :16].sum(1).view(-1, 1, 2, 8).sum(2).expand(-1, 100, -1),
        torch.manual_seed(0),
    )
    assert hasty == {"accuracy": 1.0, "strict_accuracy": 0.0}


def test_progress_and_compress_recovers_from_a_diverged_active_column(cli):
    class Spoils(clbench.Strategy):
        def consolidate(self, run, phase, trace):
            if run.visit == 0 and phase.name == "compress":
                run.model.network.active.column.layers["output"].bias.data[0] = torch.inf

    settings = {"steps": 60, "hidden": 80, "n_tasks": 2, "curve_every": 20}
    settings |= {"progress-compress.examples": 64, "progress-compress.strength": 0}
    result = clbench.run("pdigits20", ["progress-compress", Spoils], settings=settings)
    assert result.record["abandoned"] == [{"task": 2, "phase": "progress"}]
    assert [curve["after_task"] for curve in result.record["curves"]] == [1, 2]
    assert result.matrix.iloc[1, 1] > 0.5


@pytest.mark.parametrize("reaction", ["none", "swallowed", "tried again"])
def test_divergence_that_a_strategy_does_not_mend_fails_the_run(reaction):
    class Hopeless(clbench.Strategy):
        def phases(self, run, task):
            run.model.get_parameter(BIAS).data[0] = torch.inf
            usual = run.scenario.phase(task)
            return [usual, usual] if reaction == "none" else self.catching(usual)

        def catching(self, phase):
            try:
                yield phase
            except clbench.Diverged:
                yield from [phase] * (reaction == "tried again")

    with pytest.raises(clbench.Diverged):
        train(learner_of(Hopeless), 1)
