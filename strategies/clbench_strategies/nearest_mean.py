from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from clbench import IMPOSSIBLE_LOGIT, Refused, Run


@dataclass
class NearestMean:
    """Between tasks, it takes the place of the network's last layer.

    The nearest of some unit vectors is the one with the largest product, so the means are simply
    that layer's weights. Scoring and kept models then need nothing more.
    """

    layer: str = ""
    trained: dict[str, Tensor] = field(default_factory=dict)
    """The layer's own weights, while the means stand in."""

    def features(self, run: Run, inputs: Iterable[Tensor]) -> Tensor:
        """Return the last layer's inputs, normalised."""
        found: list[Tensor] = []
        with run.evaluating(run.model):
            for x in inputs:
                self.layer = self.layer or _last_layer(run, x[:2])
                layer = run.model.get_submodule(self.layer)
                with layer.register_forward_pre_hook(lambda _, given: found.append(given[0])):
                    run.model(x, None)
        return functional.normalize(torch.cat(found))

    @torch.no_grad()
    def take_over(self, run: Run, features: Tensor, labels: Tensor) -> None:
        layer = run.model.get_submodule(self.layer)
        assert isinstance(layer, nn.Linear)
        self.trained = {name: part.clone() for name, part in layer.state_dict().items()}
        members = functional.one_hot(labels, layer.out_features).to(features)
        layer.weight.copy_(functional.normalize(members.T @ features))
        layer.bias.copy_(torch.where(members.any(0), 0, IMPOSSIBLE_LOGIT))

    def give_way(self, run: Run) -> None:
        if self.trained:
            run.model.get_submodule(self.layer).load_state_dict(self.trained)
            self.trained = {}


def _last_layer(run: Run, x: Tensor) -> str:
    calls: list[tuple[str, Tensor]] = []
    hooks = [
        part.register_forward_hook(lambda _, __, output, name=name: calls.append((name, output)))
        for name, part in run.model.named_modules()
        if isinstance(part, nn.Linear) and part.bias is not None
    ]
    outputs = run.model(x, None)[:, : run.model.open_outputs]
    for hook in hooks:
        hook.remove()
    for name, output in reversed(calls):
        if torch.equal(output[:, : run.model.open_outputs], outputs):
            return name
    raise Refused("its class means need a network that ends in a linear layer with biases")
