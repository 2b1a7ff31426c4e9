from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from clbench import Classification, Edit, Phase, Refused, Run, Step, Strategy, Task, Term, option
from clbench_strategies.vit import NEEDS_IMAGES, frozen_transformers


@dataclass
class L2P(Strategy):
    """Learning to prompt (Wang et al. 2022): a pool of prompts for a frozen vision transformer.

    The frozen class token q picks the prompts P_i whose keys k_i are nearest. The network above
    reads the mean output at those prompts, for the tokens [P_1 ... P_n, x]. The loss is
        cross-entropy among the task's classes - pull x sum_i cos(q, k_i)
    """

    pool: int = option(10, "Prompts in the pool.", ge=1, le=10_000)
    length: int = option(5, "Tokens in each prompt.", ge=1, le=1000)
    chosen: int = option(5, "Prompts that each image gets.", ge=1)
    pull: float = option(0.1, "The weight that draws chosen keys to the query.", ge=0)

    scenario_settings = NEEDS_IMAGES

    def setup(self, run: Run) -> None:
        if self.chosen > self.pool:
            raise Refused(f"it can't choose {self.chosen} prompts from a pool of {self.pool}")
        transformer, *others = frozen_transformers(run)
        if others or not all(isinstance(task, Classification) for task in run.tasks):
            raise Refused("it needs classification tasks, and just one transformer")
        like = transformer.cls_token
        self.prompts = Prompts(self.pool, self.length, like.shape[-1], self.chosen).to(like)
        transformer.blocks = Prompted(transformer.blocks, transformer.norm, self.prompts)
        transformer.norm, transformer.global_pool = nn.Identity(), "token"

    def phases(self, run: Run, task: Task) -> Iterator[Phase]:
        assert isinstance(task, Classification)
        classes = task.train.labels.unique()

        def objective(step: Step) -> Tensor:
            choices: list[tuple[Tensor, Tensor]] = []
            with self.prompts.register_forward_hook(lambda _, __, choice: choices.append(choice)):
                outputs, y = step.outputs, step.batch.y
                if not choices:  # Another strategy has already made the pass.
                    outputs = step.predict(step.batch.x)
            # Replayed examples in the batch bring their classes in.
            mask = torch.full_like(outputs[0], -torch.inf).index_fill(0, torch.cat([classes, y]), 0)
            similarity = torch.cat([cosines for _, cosines in choices]).sum(1).mean()
            return functional.cross_entropy(outputs + mask, y) - self.pull * similarity

        yield replace(run.scenario.phase(task), objective=objective, static=True)

    def terms(self, run: Run, phase: Phase) -> Iterator[Term]:
        def clip(step: Step) -> None:
            nn.utils.clip_grad_norm_(step.model.parameters(), 1.0)

        yield Edit(gradients=clip, static=True)


class Prompts(nn.Module):
    def __init__(self, pool: int, length: int, size: int, chosen: int) -> None:
        super().__init__()
        self.chosen = chosen
        self.keys = nn.Parameter(torch.empty(pool, size).uniform_(-1, 1))
        self.tokens = nn.Parameter(torch.empty(pool, length, size).uniform_(-1, 1))

    def forward(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """Return each query's prompts end to end, and its cosines with their keys."""
        cosines = functional.normalize(query) @ functional.normalize(self.keys).T
        nearest = cosines.topk(self.chosen)
        return self.tokens[nearest.indices].flatten(1, 2), nearest.values


class Prompted(nn.Module):
    """Takes the place of a transformer's blocks, and gives one token for the class token's."""

    static = True

    def __init__(self, blocks: nn.Module, norm: nn.Module, prompts: Prompts) -> None:
        super().__init__()
        self.encoder, self.prompts = nn.Sequential(blocks, norm), prompts

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            query = self.encoder(x)[:, 0]
        tokens, _ = self.prompts(query)
        return self.encoder(torch.cat([tokens, x], 1))[:, : tokens.shape[1]].mean(1, keepdim=True)
