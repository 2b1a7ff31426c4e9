"""Tables, folders and arrays as people lay them out: read right, or named."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import ExifTags, Image

from clbench import ClbenchError
from clbench_scenarios.custom.base import Split

RANDOM = np.random.default_rng(0)
Y = np.arange(40) % 4
TABLE = pd.DataFrame(
    {
        "größe": (Y + RANDOM.random(40)).round(2),
        "mass": (1500 * RANDOM.normal(size=40)).round(1),
        "kind": np.array(["None", "café", "iris, blue", "rose"])[Y],
    }
)
CLEAN = TABLE.to_csv(index=False)
EUROPEAN = TABLE.to_csv(index=False, sep=";", decimal=",")
PIXELS = RANDOM.integers(256, size=(40, 6, 8, 3), dtype=np.uint8)


def read(data, **settings):
    found = Split(data=data, **settings).read(Path())
    parts = [(e.x[e.rows].tolist(), e.labels.tolist()) for e in (found.train, found.scored)]
    return list(found.classes), *parts


def table(content, name="table.csv", **settings):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read(Path(name), **settings)


def test_a_table_is_divided_and_standardised():
    classes, (x, y), (_, tested) = table(CLEAN)
    assert classes == ["None", "café", "iris, blue", "rose"]
    assert sorted(tested) == [0, 0, 1, 1, 2, 2, 3, 3]
    np.testing.assert_allclose([np.mean(x, 0), np.std(x, 0)], [[0, 0], [1, 1]], atol=1e-6)
    assert np.corrcoef(np.array(x)[:, 0], y)[0, 1] > 0.9
    _, (fewer, _), (validation, _) = table(CLEAN, score_on="validation")
    assert len(fewer) + len(validation) == len(x)


@pytest.mark.parametrize(
    "content",
    [
        EUROPEAN,
        ("Plants, 2024;;\n;;\n" + EUROPEAN + ";;\n\n").replace("\n", "\r\n").encode("cp1252"),
        "sep=;\n" + EUROPEAN.replace("\n", "\n\n").replace("-", "\N{MINUS SIGN}"),
        TABLE.to_csv(index=False, decimal=",").encode("utf-8-sig"),
        TABLE.to_csv(index=False, sep="\t").encode("utf-16"),
        TABLE.to_csv(),
        TABLE.to_csv(index=False, header=False),
        TABLE.set_axis([0, 1, "label"], axis=1).to_csv(index=False),
        CLEAN.replace("rose", "rose ", 3).replace("\n", ",\n"),
    ],
    ids=range(9),
)
def test_a_table_reads_alike_however_it_was_saved(content):
    assert table(content) == table(CLEAN)


def test_a_tables_own_split_is_kept():
    named = TABLE.assign(note="fine", kind=Y)
    Path("two").mkdir()
    named[:28].to_csv("two/train.csv")
    named[28:].iloc[:, ::-1].to_csv("two/Test.csv")
    one = named.assign(Split=["train"] * 28 + ["Val"] * 12).to_csv()
    settings = {"label": "kind", "ignore": "note"}
    assert (found := table(one, **settings)) == read(Path("two"), **settings)
    assert found[2][1] == Y[28:].tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "1,n/a,rose\n", "Row 42 of table.csv has 'n/a' under 'mass'"),
        (CLEAN + '1,"1,234",rose\n', "'1,234' under 'mass'"),
        (EUROPEAN + "1;1.234;rose\n", "'1.234' under 'mass'"),
        ("Title\n" + CLEAN + "1,2,\n", "Row 43 of table.csv has no 'kind'"),
        (CLEAN.replace("\n", "\ncm,g,-\n", 1), "Row 2 of table.csv has 'cm'"),
        (TABLE.assign(kind=Y).to_csv(), "--set label=NAME, such as 'kind'"),
        (TABLE.assign(split="spare").to_csv(), "has the split 'spare'"),
        ("a,b,label\n", "no rows of data"),
        ("", "no columns"),
    ],
    ids=range(9),
)
def test_a_bad_table_is_explained(content, message):
    with pytest.raises(ClbenchError, match=message):
        table(content)


def write(folder, rows=range(40), name="{}.png"):
    for row in rows:
        (own := Path(folder, f"c{Y[row]}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[row]).save(own / name.format(f"{row:02}"), "PNG")


def test_ordinary_layouts_of_images_and_arrays_work():
    for root, names in {"a": ("train", "test"), "b/unpacked": ("Training", "val")}.items():
        write(f"{root}/{names[0]}", range(28))
        write(f"{root}/{names[1]}", range(28, 40))
    assert read(Path("a")) == read(Path("b"))
    write("whole")
    order = np.argsort(Y, kind="stable")
    labels = np.array(["c0", "c1", "c2", "c3 "])[Y[order]]
    np.savez("whole.npz", X=PIXELS[order], y=labels)
    assert (whole := read(Path("whole"))) == read(Path("whole.npz"))
    assert (len(whole[1][1]), len(whole[2][1])) == (32, 8)
    for name in ("seg_train", "seg_test"):
        write(f"odd/{name}")
    with pytest.raises(ClbenchError, match="which are the classes"):
        read(Path("odd"))


def test_images_count_whatever_their_suffix_and_other_files_are_counted(capsys):
    write("plain")
    write("odd", range(10))
    write("odd", range(10, 40), "{}.scan")
    Path("odd/c0/notes.txt").write_text("Taken in May.")
    assert read(Path("odd")) == read(Path("plain"))
    assert "Passed over 1 of 41 files" in capsys.readouterr().err
    Path("odd/c0/phone.heic").write_text("Not a format that Pillow reads.")
    with pytest.raises(ClbenchError, match=r"phone\.heic"):
        read(Path("odd"))


@pytest.mark.parametrize("mode", ["P", "RGBA", "LA", "CMYK", "1", "I;16", "turned"])
def test_an_image_reads_alike_from_a_folder_and_from_a_dataset(mode):
    exif, items = Image.Exif(), []
    exif[ExifTags.Base.Orientation] = 6 if mode == "turned" else 1
    for row in np.argsort(Y, kind="stable"):
        path = Path("pictures", str(Y[row]), f"{row:02}.{'jpg' if mode == 'CMYK' else 'png'}")
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(PIXELS[row])
        image = image if mode == "turned" else image.convert("L").convert(mode)
        image.save(path, exif=exif)
        items.append((Image.open(io.BytesIO(path.read_bytes())), Y[row]))
    found = read(Path("pictures"))
    assert found == read(torch.utils.data.Subset(items, range(40)))
    assert np.shape(found[1][0])[2:] == ((8, 6) if mode == "turned" else (6, 8))


@pytest.mark.parametrize(
    ("tested", "message"),
    [(PIXELS[28:] / 255, "one scale"), (PIXELS[:12], "are training inputs too")],
    ids=["scale", "leak"],
)
def test_an_unfair_test_split_is_refused(tested, message):
    np.savez("own.npz", x_train=PIXELS[:28], y_train=Y[:28], x_test=tested, y_test=Y[28:])
    with pytest.raises(ClbenchError, match=message):
        read(Path("own.npz"))


def test_inputs_with_few_values_may_recur_in_the_test_split():
    bits = np.eye(4)[Y]
    np.savez("own.npz", x_train=bits[:28], y_train=Y[:28], x_test=bits[28:], y_test=Y[28:])
    assert read(Path("own.npz"))[2][0] == bits[28:].tolist()


def test_an_array_too_large_for_memory_is_refused_unread():
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**7, 10**7)}
    with zipfile.ZipFile("huge.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            with archive.open(name, "w") as file:
                np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ClbenchError, match="array x needs about 100,000"):
        read(Path("huge.npz"))
