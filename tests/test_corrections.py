"""`data.corrections`, as spreadsheets save it."""

from pathlib import Path

import pytest
from photos import FROZEN, draw_photos
from running import cli, pasted

import cnn_lab
from cnn_lab.data.sources import load_dataset
from cnn_lab.runs.folder import RunFolder

HEADER = "path,problem,label,suggested,score,correction\n"


@pytest.fixture
def corrected():
    draw_photos("photos", {"red": 3, "=blue": 3, "7": 1})

    def load(text, *words):
        Path("fix.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        words = words or ("data=folder", "data.root=photos")
        dataset = load_dataset(cnn_lab.configure(*words, "data.corrections=fix.csv").data, 32)
        return {dataset.path(row): dataset.label_names(row) for row in dataset.rows}

    return load


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "red/0-0.png,a,b,c,1,'=blue\nred/0-1.png,a,b,c,1,\n'=blue/0-0.png,a,b,c,1,skip\n",
        "\ufeffPath;Score;Correction\r\nred/0-0.png;0,5;=BLUE\r\n;;\r\n=blue/0-0.png;1,5;Skip \r\n",
        'Path or correction\n\n"correction"\t"path"\n=blue\tRED\\0-0.png\nskip\t=blue/0-0.png',
        "path , correction,,\rred/0-0.png , =blue\rred/0-0.png,=blue\r./=blue/0-0.png,skip,,\r",
    ],
)
def test_every_way_of_saving_gives_the_same_labels(corrected, text):
    expected = corrected(HEADER) | {"red/0-0.png": ("=blue",)}
    del expected["=blue/0-0.png"]
    assert corrected(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,correction\nred/0-0.png,7.0\nred/9.png,red", "line 3: the data has no image 'red/9"),
        ("path,correction\nred/0-0.png,rde", "line 2: 'rde' is not a class. Did you mean red"),
        ("path,correction\nred/0-0.png,red|7", r"line 2: 'red\|7' is not a class"),
        ("path,correction\nred/0-0.png,7\nred/0-0.png,skip", "line 3: line 2 corrects"),
        ("path,correction\nred/0-0.png,,7", "line 2 has more cells"),
        ("path,label\nred/0-0.png,7", "needs the columns path and correction"),
        ("path,correction".encode("utf-16"), "Save it as CSV UTF-8"),
    ],
)
def test_a_slip_is_refused_by_its_row(corrected, text, message):
    with pytest.raises(cnn_lab.UserError, match=message):
        corrected(text)


def test_multi_label_data_takes_several_labels_or_none(corrected):
    Path("labels.csv").write_text("red/0-0.png,a|b\nred/0-1.png,a\nred/0-2.png,b\n7/0-0.png,b")
    words = ("data=csv", "data.table=labels.csv", "data.root=photos")
    labels = corrected("path,correction\nred/0-0.png,none\nred/0-1.png,b | a", *words)
    assert (labels["red/0-0.png"], labels["red/0-1.png"]) == ((), ("a", "b"))


def test_images_that_are_not_files_are_named_by_number(corrected):
    Path("cifar").mkdir()
    Path("cifar/data_batch_1.bin").write_bytes(b"".join(bytes([n]) * 3073 for n in range(10)))
    labels = corrected("path,correction\nimage 0,cat\nimage 1,skip", "data.root=cifar")
    assert labels["image 0"] == ("cat",) and len(labels) == 9


def test_the_printed_command_keeps_the_earlier_round(corrected, capsys):
    draw_photos("photos", {"red": 9, "=blue": 9})
    Path("fix.csv").write_text("path,correction\nred/0-0.png,skip\n")
    first = cnn_lab.learn("photos", *FROZEN, "data.corrections=fix.csv")
    first.audit_file.write_text("path,correction\n7/0-0.png,red\n")
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "data.corrections=" in line)
    cli(*pasted(line)[1:], "hydra.run.dir=second")
    labels = {row.path: row.labels for row in RunFolder("second").read_split()}
    assert labels["7/0-0.png"] == ("red",) and "red/0-0.png" not in labels


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("[a.csv, my b.csv ]", ["a.csv", "my b.csv"]),
        ("""["Smith, J.csv", 'b,c.csv',it's.csv]""", ["Smith, J.csv", "b,c.csv", "it's.csv"]),
    ],
)
def test_a_list_of_tables_is_read_as_typed(text, names):
    tables = cnn_lab.configure(f"data.corrections={text}").data.correction_tables
    assert [table.name for table in tables] == names
