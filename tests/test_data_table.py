import numpy as np
import pytest
from PIL import Image

from cnn_lab.data.sources import load_dataset, load_for_scoring
from cnn_lab.data.sources.folder import Folder
from cnn_lab.data.sources.table import Csv
from cnn_lab.settings.size import Size
from cnn_lab.system.errors import UserError
from cnn_lab.task import make_task

ONE = {"1": "cat", "2": "dog", "3": "sea lion", "4": "cat"}
SEVERAL = {"1": "cat+dog", "2": "dog", "3": "", "4": "cat"}


@pytest.fixture
def load(tmp_path):
    (tmp_path / "images").mkdir()
    for number in range(1, 7):
        Image.new("L", (4, 4), number).save(tmp_path / "images" / f"{number}.png")

    def load(text, saved_as="utf-8", **settings):
        table = tmp_path / "labels.csv"
        table.write_bytes(text.format(images=(tmp_path / "images").as_posix()).encode(saved_as))
        return load_dataset(Csv(table=table, val_fraction=0, **settings), 4)

    return load


def labels(dataset):
    """By each image's grey level, which is the number in its name."""
    return {
        str(dataset.pixels[row, 0, 0, 0]): "+".join(dataset.label_names(row)).lower()
        for rows in dataset.splits.values()
        for row in rows
    }


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n1.png,cat\n2.png,dog\n3.png,sea lion\n4.png,cat\n",
        "1.png,cat\n2.png,dog\n3.png,sea lion\n4.png,cat",
        "\ufeffId;Breed\r\n1;cat\r\n\r\n2;dog\r\n;\r\n3;sea lion\r\n4;cat\r\n",
        "Pets,\nSaved,5 May\n\nlabel,image\nCat,1.PNG\ndog,2.png\n sea  lion ,3.png\ncat,4.png",
        "sep=\t\nname\tkind\nimages\\1.png\tcat\n./images/2.png\tdog\n3\tsea lion\n4.0\tcat\n",
        ",id,label,width\n1,4,cat,3\n2,3,sea lion,3\n3,2,dog,3\n4,1,cat,3\n",
        'path,label,remark\n{images}/1.png,cat,"a,\nb"\nC:\\pets\\images\\2.png,dog,\n'
        "/kaggle/images/3.png,sea lion,\npath,label,remark\n4.png,cat,\n4.png,cat,again\n",
        '"1.png" ,"cat"\n"2.png" , "dog" \n"3.png" ,"sea lion"\n"4.png" ,"cat"\n',
        f'id\tlabel\tnote\n1\tcat\t"Rex" at home\n2\tdog\t{"x" * 200_000}\n3\tsea lion\n4\tcat\n',
        "image,label\n7,1.png,cat\n8,2.png,dog\n9,3.png,sea lion\n10,4.png,cat\n",
        "image,label\n1.png,cat,0.9\n2.png,dog,0.8\n3.png,sea lion,1\n4.png,cat,0.7\n",
        "image,choice\n/data/upload/7/0a1b2c3d-1.png,cat\n"
        "/data/local-files/?d=pets%2Fimages/2.png,dog"
        "\nhttps://tool.example/images/3.png?token=a,sea lion\ns3://bucket/images/4.png,cat\n",
        "id,cat,dog,sea lion\n1,1,0,0\n2,0,1.0,\n3,FALSE,no,x\n4,1.0e+00,0,0\n",
    ],
)
def test_single_label_tables(load, text):
    dataset = load(text)
    assert labels(dataset) == ONE
    assert not dataset.task.multi_label and len(dataset.classes) == 3


@pytest.mark.parametrize(
    "text",
    [
        "file,labels\n1.png,cat|dog\n2.png,dog\n3.png,\n4.png,cat\n",
        "file,labels\n1.png,dog; cat\n2.png,dog\n3.png,\n4.png,cat;cat\n",
        'file,labels\n1.png,"cat, dog"\n2.png,dog\n3.png,NaN\n4.png,cat\n',
        "file,labels\n1.png,\"['cat', 'dog']\"\n2.png,['dog']\n3.png,[]\n4.png,['cat']\n",
        "file,label1,label2\n1.png,cat,dog\n2.png,dog,\n3.png,,\n4.png,,cat\n",
        "4\ncat dog \n1.png  1  1\n2.png -1  1\n3.png -1 -1\n4.png  1 -1\n",
        "id,cat,dog\n1,+1,1.0\n2,-1,1\n3,-1.0,−1\n4,1,-1\n",
        'id\tchoice\n1\t{{"choices": ["cat", "dog"]}}\n2\tdog\n3\t\n'
        '4\t{{"cat": true, "dog": false}}',
        'id\ttags\n1\t[{{"id": 3, "label": "cat"}}, {{"label": "d\\u006fg"}}]'
        '\n2\t("dog",)\n3\t[]\n4\tcat',
        "id,tags\n1,['cat' 'dog']\n2,[dog]\n3,[]\n4,['cat']\n",
        "id;dog;cat;owner\n1;1;1,00;Al\n2;1;0;Bo\n3;0;0;Cy\n4;0;1;Di\n",
    ],
)
def test_multi_label_tables(load, text):
    dataset = load(text)
    assert dataset.task.multi_label and labels(dataset) == SEVERAL


def test_spaces_part_labels_only_where_the_words_recur_as_labels(load):
    tags = load("id,tags\n1,haze road\n2,haze\n3,road water\n4,haze road water\n5,haze water\n")
    assert tags.classes == ["haze", "road", "water"]
    breeds = load("id,breed\n1,golden retriever\n2,labrador retriever\n3,pug\n")
    assert breeds.classes == ["golden retriever", "labrador retriever", "pug"]
    unclear = "id,label\n1,apple\n2,pie\n3,apple pie\n"
    with pytest.raises(UserError, match=r"line 4: is 'apple pie'.*label_separator"):
        load(unclear)
    assert labels(load(unclear, label_separator="none"))["3"] == "apple pie"
    assert labels(load(unclear, label_separator="space"))["3"] == "apple+pie"


def test_numbers_as_labels_are_not_taken_for_ids(load):
    assert labels(load("label,id\n1,3\n2.0,4\n1,5\n2,6\n")) == dict(
        zip("3456", "1212", strict=True)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,label\n\n9,cat\n2,dog\n3,cat\n8,dog\n", r"2 files.*line 3 \(9\), line 6 \(8\)"),
        ("gone.png,cat\n2.png,dog\n3.png,cat\n", r"line 1 \(gone.png\)"),
        ("file,label\ngone,cat\n2,dog\n3,cat\n", r"line 2 \(gone\)"),
        ("file,label\na.jpg,cat\nb.jpg,dog\n", "No row.*data.root"),
        ("file,label\n", "no rows"),
        ("", "no rows"),
        ("file\n1.png\n2.png\n", "no labels"),
        ("file,colour,size\n1,red,big\n2,blue,small\n", "colour, size.*data.label_columns"),
        ("id,a,b\n1,1,0\n2,0,1\n3,1,2\n4,0,1\n", "line 4: b is '2'"),
        ("id,label\n1,cat\n2,dog\n1,dog\n", "lines 2 and 4.*data.multi_label"),
        ('id,label\n1,cat\n2,"dog\n3,cat\n', "line 3.*quotation mark"),
        ("id,label,split\n1,a,train\n2,b,train\n3,a,tset\n", "line 4: 'tset'"),
        (
            "file,labels\n1.png,cat,dog\n2.png,dog\n",
            r"line 2 has more cells.*label_columns=\[2,3\]",
        ),
        ("1.png,71,cat\n2.png,72,dog\n3.png,73,cat\n4.png,74,dog\n", r"label_columns=3\."),
        ("file,no,kind\n1.png,71,cat\n2.png,72,dog\n3.png,73,cat\n", r"label_columns=kind\."),
        ("file,Patient ID\n1.png,7\n2.png,7\n3.png,8\n", "Patient ID.*data.label_columns=2"),
        ("file,label,weight\n1.png,,3\n2.png,,4\n", "label of .* is empty"),
        ("file,is_valid\n1.png,True\n2.png,False\n", "no labels"),
        ("id,a,b\n1,1,0\n2,,1\n3,-1,1\n", "line 4: a is -1.*data.uncertain"),
        ("id,a\n1,1\n2,0\n3,-1\n", "line 4: a is -1.*data.uncertain"),
        ("id,label,split\n1,a,trn\n2,b,trn\n3,a,val\n", "line 2: 'trn'.*split_column=none"),
        ("id,label,split\n1,a,0\n2,b,0\n3,a,1\n4,b,1\n", "which value of split means training"),
        ('id\tlabel\n1\t{{"a": "x", "b": "y"}}\n2\tb\n', "Which part of the cell"),
        ("image,label\nhttp://tool.example/other/1.png,a\n", "tool.example/other/1.png"),
        ("image,photo,label\n1.png,2.png,a\n3.png,4.png,b\n", "data.file_column"),
    ],
)
def test_bad_tables_are_refused_with_the_cause(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)


def test_keys_settle_what_is_unclear(load):
    text = "before,after,colour,size\n1.png,3.png,red,big\n2.png,4.png,blue,small\n"
    assert labels(load(text, file_column="After", label_columns="size")) == {
        "3": "big",
        "4": "small",
    }
    assert labels(load(text, file_column=1, label_columns=[3, 4]))["2"] == "blue+small"
    with pytest.raises(UserError, match="Did you mean colour"):
        load(text, file_column=1, label_columns="color")
    merged = load("id,label\n1,cat\n2,dog\n1,dog\n3,\n4,cat\n", multi_label=True)
    assert labels(merged) == SEVERAL


def test_a_lone_column_of_ids_is_the_label_only_if_it_is_named(load):
    text = "file,person_id\n1.png,7\n2.png,7\n3.png,8\n"
    with pytest.raises(UserError, match=r"data\.label_columns=person_id"):
        load(text)
    assert load(text, label_columns="person_id").classes == ["7", "8"]
    assert load("file,animal\n1.png,cat\n2.png,dog\n").classes == ["cat", "dog"]


def test_an_id_that_fits_two_files_is_refused(load, tmp_path):
    (tmp_path / "test").mkdir()
    Image.new("L", (4, 4)).save(tmp_path / "test" / "2.png")
    with pytest.raises(UserError, match=r"line 3: 2 could be images/2.png or test/2.png"):
        load("id,label\n1,a\n2,b\n")
    assert labels(load("id,label\n1,a\n2,b\n", root=tmp_path / "images")) == {"1": "a", "2": "b"}


def test_other_encodings_need_naming(load):
    text = "id,label\n1,crème\n2,thé\n"
    with pytest.raises(UserError, match=r"data\.encoding"):
        load(text, "cp1252")
    assert load(text, "cp1252", encoding="cp1252").classes == ["crème", "thé"]


def test_skipped_rows_are_listed_by_line(load):
    dataset = load("id,label\n1,a\n2,b\n3,\n9,a\n", skip_missing=True)
    assert labels(dataset) == {"1": "a", "2": "b"}
    assert [file.reason[:6] for file in dataset.skipped] == ["line 4", "line 5"]


@pytest.mark.parametrize("classes", [["label", *"ababa"], ["a,b", *["1,0", "0,1"] * 2, "1,0"]])
@pytest.mark.parametrize(
    ("cells", "counts"),
    [
        ("Split train Train training valid test", (3, 1, 1)),
        ("phase train train train val val", (3, 2, 0)),
        ("is_valid False False False True True", (3, 2, 0)),
        ("IsTest 0 0 0 0 1", (4, 0, 1)),
        ("is_training_image 1 1 1 1 0", (4, 1, 0)),
        ("train yes yes yes no no", (3, 2, 0)),
        ("val,test 0,0 0,0 0,0 1,0 0,1", (3, 1, 1)),
        ("partition 0 0 0 1 2", (3, 1, 1)),
        ("split True True True True False", (4, 1, 0)),
    ],
)
def test_a_split_column_is_followed_and_is_no_class(load, classes, cells, counts):
    rows = zip(["id", *"12345"], classes, cells.split(), strict=True)
    dataset = load("\n".join(map(",".join, rows)))
    assert (dataset.classes, tuple(dataset.counts.values())) == (["a", "b"], counts)
    assert f"the split from {cells.split()[0].replace(',', ', ')} (" in dataset.notes[0]


def test_a_train_among_vehicles_is_a_class(load):
    text = "id,bus,car,train\n1,1,0,0\n2,0,1,0\n3,0,0,1\n4,0,0,1\n5,0,0,1\n"
    assert load(text).classes == ["bus", "car", "train"]
    unclear = text + "6,1,1,1\n"
    with pytest.raises(UserError, match=r"a class or the split.*data\.split_column=none"):
        load(unclear)
    assert load(unclear, split_column="none").classes == ["bus", "car", "train"]


@pytest.mark.parametrize(
    ("meaning", "third", "alone"),
    [("positive", "a+b", "1"), ("negative", "b", "0"), ("skip", 0, 0)],
)
def test_uncertain_findings_mean_what_the_user_says(load, meaning, third, alone):
    text = "id,a,b\n1,1.0,\n2,,1.0\n3,-1.0,1.0\n4,0.0,\n"
    several = labels(load(text, uncertain=meaning))
    assert several.pop("3", 0) == third and several == {"1": "a", "2": "b", "4": ""}
    single = labels(load(text, uncertain=meaning, label_columns="a"))
    assert single.pop("3", 0) == alone and single == {"1": "1", "2": "0", "4": "0"}
    assert load(text, uncertain="class", label_columns="a").classes == ["0", "1", "-1"]


def test_columns_with_no_heading_are_named_by_number(load):
    text = "1.png,cat,dog\n2.png,dog\n3.png\n4.png,cat\n"
    assert labels(load(text, label_columns=[2, 3])) == SEVERAL
    assert labels(load(text, label_columns=2)) == {"1": "cat", "2": "dog", "4": "cat"}


def test_a_recorded_multi_label_split_needs_no_table(load, tmp_path):
    first = load("file,labels\n1.png,cat|dog\n2.png,dog\n3.png,\n4.png,cat\n")
    data = Csv(table=tmp_path / "labels.csv")
    with pytest.raises(UserError, match="several labels"):
        load_for_scoring(data, Size(4, 4), make_task(first.classes, False))
    data.table.unlink()
    assert labels(load_dataset(data, 4, first.split_rows(), first.task)) == SEVERAL


def test_a_table_gives_the_same_data_as_class_folders(tmp_path):
    rng, lines = np.random.default_rng(0), []
    for number in range(40):
        label, image = ["9", "10", "Owl"][number % 3], rng.integers(256, size=(4, 4, 3), dtype="B")
        for path in (f"folders/{label}/{number}.png", f"flat/x{99 - number}.png"):
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(tmp_path / path)
        lines.append(f"x{99 - number},{label}")
    (tmp_path / "labels.csv").write_text("\n".join(["id,label", *rng.permutation(lines)]))
    table = load_dataset(Csv(table=tmp_path / "labels.csv", root=tmp_path / "flat"), 4)
    folders = load_dataset(Folder(root=tmp_path / "folders"), 4)
    assert table.classes == folders.classes == ["9", "10", "Owl"]
    for split in ("train", "val"):
        ours, theirs = table.splits[split], folders.splits[split]
        np.testing.assert_array_equal(table.pixels[ours], folders.pixels[theirs])
        np.testing.assert_array_equal(table.labels[ours], folders.labels[theirs])
