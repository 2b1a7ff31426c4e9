"""A stored run's files are checked when they are read."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import REPOSITORY, TINY

import clbench
from clbench import ClbenchError
from clbench.results import matrices, schema
from clbench.runs import checkpoint


@pytest.fixture(params=["today's", "an older release's"])
def stored(request, run):
    if request.param == "today's":
        return run("si", settings={"steps": 5})
    source = next((REPOSITORY / "tests/stored/published").glob("*_seed0*"))
    return clbench.load(shutil.copytree(source, "copy"))


SAVED_AGAIN = {
    "with pandas' index": lambda path: pd.read_csv(path).to_csv(path),
    "sorted": lambda path: pd.read_csv(path)[::-1].to_csv(path, index=False),
    "by a spreadsheet": lambda path: pd.read_csv(path).to_csv(
        path, index=False, encoding="utf-8-sig", lineterminator="\r\n", float_format="%.9f"
    ),
    "with blank lines": lambda path: path.write_text(path.read_text() + "\n,,\n"),
}
DAMAGED = {
    "empty": lambda text: "",
    "a row short": lambda text: text[: text.rindex("\n", 0, -1) + 1],
    "cut in a row": lambda text: text[: text.rindex(",")],
    "cut in a number": lambda text: text[: text.rindex(".") + 1],
    "a row twice": lambda text: text.replace("\n2,", "\n1,"),
    "columns swapped": lambda text: text.replace("task_1,task_2", "task_2,task_1"),
    "in percent": lambda text: text.replace(",0.", ",9"),
    "zeroed": lambda text: text[:60] + "\0" * 20 + text[80:],
}


def test_a_matrix_that_another_tool_saved_reads_the_same(stored):
    right, path = stored.matrix, stored.folder / "matrix.csv"
    original = path.read_bytes()
    for save in SAVED_AGAIN.values():
        path.write_bytes(original)
        save(path)
        pd.testing.assert_frame_equal(clbench.load(stored.folder).matrix, right, atol=1e-8)


def test_a_damaged_matrix_is_named_with_the_way_out(stored):
    path = stored.folder / "matrix.csv"
    original = path.read_text()
    for damage in DAMAGED.values():
        path.write_text(damage(original))
        with pytest.raises(ClbenchError, match=r"matrix\.csv is damaged: .* delete it"):
            clbench.load(stored.folder).check()


def test_one_changed_score_shows(run):
    path = run("si", settings={"steps": 5}).folder / "matrix.csv"
    table = pd.read_csv(path)
    table.loc[1, "task_1"] += 0.001
    table.to_csv(path, index=False)
    with pytest.raises(ClbenchError, match="its scores aren't those"):
        clbench.load(path.parent).first(3)


def test_awkward_names_and_empty_cells_come_back_from_csv():
    tasks = ['a,"b"', "=1+1", "two\nlines", "\rc", "é", "after_task"]
    cells = np.random.default_rng(0).normal(size=(9, 6))
    cells[cells < 0] = cells[4] = np.nan
    Path("m.csv").write_bytes(matrices.to_csv(cells, tasks).encode())
    np.testing.assert_array_equal(matrices.read_csv(Path("m.csv"), 9, tasks)[0], cells)
    np.testing.assert_allclose(pd.read_csv("m.csv", index_col=0), cells)


def test_a_broken_record_is_named_with_the_way_out(stored):
    path, record = stored.folder / "run.json", stored.record
    required = schema.Record.__required_keys__ - {"format"}
    broken = [{k: v for k, v in record.items() if k != key} for key in required]
    broken += [record | {key: [[]]} for key in record.keys() - {"format"}]
    broken += [record | {"order": [99]}, record | {"status": "done"}, record | {"date": "today"}]
    for text in ["", path.read_text()[:200], *map(json.dumps, broken)]:
        path.write_text(text)
        with pytest.raises(ClbenchError, match=r"run\.json is damaged: .* delete it"):
            clbench.load(stored.folder)


def test_every_key_that_a_run_writes_is_in_the_schema(run):
    assert run("si", settings={"steps": 5}).record.keys() <= schema.Record.__annotations__.keys()


def test_loading_can_pass_over_foreign_and_damaged_runs(run):
    good, bad = (run("finetune", settings={"steps": 5}, seed=seed) for seed in (0, 1))
    (bad.folder / "matrix.csv").write_text("")
    Path("results/run.json").write_text('{"model": "other"}')
    skipped = []
    assert [found.folder for found in clbench.load_all("results", skipped.append)] == [good.folder]
    assert len(skipped) == 2


def test_a_run_refuses_its_damaged_files_until_they_are_deleted(cli):
    line = f"run {TINY} --strategy si --tasks 2"
    cli(line)
    cli(f"{line} --seed 1")
    mine, other = clbench.load("results")
    right = mine.matrix
    for name, content in [
        ("matrix.csv", "after_task,task_1,task_2\n"),
        ("run.json", "{"),
        ("run.json", (other.folder / "run.json").read_text()),
    ]:
        (mine.folder / name).write_text(content)
        ended = cli(line)
        assert (ended.code, f"{mine.folder / name} is damaged" in ended.err) == (2, True)
        (mine.folder / name).unlink()
        assert "resuming after task 2" in cli(line).err
        assert clbench.load(mine.folder).matrix.equals(right)


def test_any_changed_byte_of_a_checkpoint_is_refused(run):
    result = run("si", tasks=1, settings={"hidden": 8})
    path = result.folder / checkpoint.NAME
    content = path.read_bytes()
    header = 8 + int.from_bytes(content[:8], "little")
    places = [*range(0, len(content[:header].rstrip()), 7), *range(header, len(content), 97)]
    for place in places:
        path.write_bytes(content[:place] + bytes([content[place] ^ 0x41]) + content[place + 1 :])
        with pytest.raises(ClbenchError, match=r"checkpoint\.safetensors .* (delete it|Upgrade)"):
            checkpoint.read(path, result.record["hash"])


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "model-1.safetensors"])
def test_another_seeds_file_is_refused(run, name):
    mine, other = (run("si", tasks=1, seed=seed, keep_model=True) for seed in (0, 1))
    shutil.copy(other.folder / name, mine.folder)
    with pytest.raises(ClbenchError, match="belongs to another run"):
        clbench.load_model(mine) if name.startswith("model") else run("si")
