"""Draw one trial of each task: `python -m clbench_scenarios.cognitive.figure FILE_STEM`."""

import sys
from pathlib import Path

import torch

from clbench import figure
from clbench_scenarios.cognitive.families import TASKS
from clbench_scenarios.cognitive.trials import FIXATE, TRIAL_MS, Trials, tuning


def draw_trials(stem: Path) -> None:
    with figure(stem, 10, 9) as drawing:
        drawing.suptitle("Above, the input units' activity. Below, the target action.")
        grid = drawing.subplots(8, 5, sharex=True, height_ratios=[2, 1] * 4)
        for number, (name, family) in enumerate(TASKS.items()):
            batch = family(Trials(16, torch.Generator().manual_seed(number), "code"))
            shown = int((batch.y[:, -1] != FIXATE).int().argmax())  # The first with a response.
            row, column = divmod(number, 5)
            inputs, target = grid[2 * row : 2 * row + 2, column]
            activity = (batch.x[shown] @ tuning("code")).T
            inputs.imshow(
                activity,
                "Blues",
                aspect="auto",
                vmax=6.4,
                origin="lower",
                extent=(0, TRIAL_MS, 0, 68),
            )
            inputs.hlines([32, 64], 0, TRIAL_MS, "0.7", linewidth=0.6)
            inputs.set_title(name)
            inputs.set_yticks([16, 48, 66], ["location 1", "location 2", "fixation"])
            target.stairs(
                batch.y[shown],
                torch.linspace(0, TRIAL_MS, 101),
                baseline=None,
                color="#D55E00",
                linewidth=1.5,
            )
            target.set_ylim(-0.7, FIXATE + 0.7)
            target.set_yticks([0, 4, FIXATE], ["0°", "180°", "fixate"])
            for axes in (inputs, target):
                axes.tick_params(labelleft=column == 0)
        drawing.supxlabel("time (ms)", fontsize="medium")


if __name__ == "__main__":
    draw_trials(Path(sys.argv[1]))
