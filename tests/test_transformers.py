"""Prompts and adapters, through a real frozen vision transformer."""

import numpy as np
import pytest
import torch
from pretrained import DATA, SMALL, VIT, fetched, write_images
from support import learner_of, same, train, weights
from test_capture import assert_every_path_agrees
from torch.nn import functional

import clbench
from clbench.core.network import is_static
from clbench.runs import checkpoint

ON_VIT = SMALL | {"backbone": VIT, "network": "linear", "setting": "class", "steps": 2}


@pytest.fixture(autouse=True)
def images():
    fetched(VIT)
    write_images()


def through_vit(strategy, settings=()):
    return learner_of(strategy, "split", ON_VIT | dict(settings), data_dir=DATA)


def changed_by_a_task(learner):
    before = weights(learner)
    train(learner, 1)
    return {
        name for name, after in weights(learner).items() if not torch.equal(after, before[name])
    }


def test_l2p_has_the_papers_outputs_and_loss():
    plain = through_vit("finetune", {"cache_features": False}).run.model.network
    (prepare, vit), learner = plain.backbone, through_vit("l2p")
    run, strategy = learner.run, learner.strategies["l2p"]
    task, keys, pool = run.tasks[1], strategy.prompts.keys, strategy.prompts.tokens
    (phase,) = strategy.phases(run, task)
    step = clbench.Step(run.model, phase, 0, torch.Generator())
    loss, x = step.loss.value, prepare(step.batch.x.double())

    nearest = functional.cosine_similarity(vit(x)[:, None], keys, dim=2).topk(5)
    tokens = torch.cat([pool[nearest.indices].flatten(1, 2), vit._pos_embed(vit.patch_embed(x))], 1)
    logits = plain.head(vit.norm(vit.blocks(tokens))[:, :25].mean(1), clbench.Context())
    torch.testing.assert_close(step.outputs, logits)
    own = functional.cross_entropy(logits[:, 2:], step.batch.y - 2)
    torch.testing.assert_close(loss, own - 0.1 * nearest.values.sum(1).mean())
    trained = {name.rpartition(".")[2] for name in changed_by_a_task(learner)}
    assert trained == {"keys", "tokens", "weight", "bias"}
    assert same(
        vit.blocks.state_dict(), run.model.network.backbone[1].blocks.encoder[0].state_dict()
    )


def test_l2p_combines_with_replay():
    assert any(name.endswith("keys") for name in changed_by_a_task(through_vit("l2p+er")))


def test_lora_starts_as_the_frozen_features_and_trains_only_its_adapters_and_the_head():
    cached, learner = through_vit("finetune").run, through_vit("lora")
    outputs = [
        run.model(next(run.tasks[0].batches(run.tasks[0].train)).x, 0)
        for run in (cached, learner.run)
    ]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)
    changed = changed_by_a_task(learner)
    adapters = {name for name in changed if ".query." in name or ".value." in name}
    assert len(adapters) == 12 * 2 * 2
    assert changed - adapters == set(learner.run.model.names_in("network.head"))


@pytest.mark.parametrize(
    ("partner", "settings"), [("si", {}), ("ewc", {"ewc.examples": 2}), ("er", {})]
)
def test_a_regulariser_or_replay_acts_on_the_adapters(partner, settings):
    def adapter(strategy, settings=()):
        learner = through_vit(strategy, {"batch_size": 2} | dict(settings))
        name = "network.backbone.1.blocks.5.attn.qkv.value.1.weight"
        return [train(learner, 1) and weights(learner)[name] for _ in range(2)]

    alone, combined = adapter("lora"), adapter(f"lora+{partner}", settings)
    assert partner == "er" or torch.allclose(combined[0], alone[0])
    assert not torch.allclose(combined[1], alone[1])


def test_frozen_weights_are_neither_saved_nor_counted_as_trained(run):
    settings = ON_VIT | {"setting": "task"}
    options = {"data_dir": DATA, "keep_model": True}
    stopped = run("lora+lwf", "split", settings, tasks=1, **options)
    trained = 12 * 2 * 2 * 4 * 192 + 193 * 4
    assert stopped.record["trained_parameters"] == trained
    assert stopped.record["parameters"] > 100 * trained
    assert (stopped.folder / checkpoint.NAME).stat().st_size < 1e6
    resumed, whole = (
        run("lora+lwf", "split", settings, out=out, **options) for out in ("results/runs", "whole")
    )
    models = [clbench.load_model(result, data_dir=DATA) for result in (resumed, whole)]
    assert same(*(model.state_dict() for model in models))
    assert np.array_equal(resumed.matrix, whole.matrix, equal_nan=True)


@pytest.mark.parametrize("name", ["l2p", "lora"])
def test_without_a_frozen_transformer_they_say_what_they_need(name):
    for settings in ({"backbone": None}, {"train_backbone": True}):
        with pytest.raises(clbench.Refused, match="--set backbone=timm/vit"):
            through_vit(name, settings)


@pytest.mark.parametrize("strategy", ["l2p", "lora"])
def test_the_real_transformer_is_captured_and_stacked(strategy):
    class Shallow(clbench.Strategy):
        def network(self, run):
            network = run.build_network()
            del network.backbone[1].blocks[1:]
            return network

    def make(**how):
        settings = ON_VIT | {"steps": 11, "batch_size": 2, "optimizer": "sgd"}
        return learner_of([Shallow, strategy], "split", settings, data_dir=DATA, **how)

    assert_every_path_agrees(make, visits=1)


def test_a_users_part_within_a_backbone_must_declare_itself():
    class Counting(torch.nn.Identity):
        pass

    network = through_vit("lora").run.model.network
    assert is_static(network)
    network.backbone[1].blocks[0].mlp = Counting()
    assert not is_static(network)
