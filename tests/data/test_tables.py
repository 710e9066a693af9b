import csv
import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tfadv.data import read


@pytest.fixture(autouse=True)
def files(put):
    for name in ("set/images/a.png", "set/images/b c.png", "set/1.wav", "set/2.wav"):
        put(name)


def labels(dataset):
    return {example.name: example.label for example in dataset}


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nimages/a.png,3\nimages/b c.png,0\n",
        "\ufeffFile Name ; LABEL\r\n images\\a.png ; 3,0\r\n;\r\n\r\n.\\images\\b c.png;0\r\n",
        "images/a.png\t3\rimages/b c.png\t0",
        "3|a.png\n0|b c.png\n",
        'a.png 3\n"b c.png" 0\n',
        "sep=,\nLabels of a.png,,\nMade by,me,today\n\n,target,path,label\n0,9,a.png,3.0\n1,9,b c.png,00\n",
        "picture,breed\nA.PNG,3\n# checked\npicture,breed\nb c.png,0\nb c.png,0\n",
        "a.png,3.000000000000000000e+00\nb\xa0c.png,0.000000\n",
        "ImageId,TargetClass,TrueLabel\na,9,3\nb c,9,0\n",
        "file,label\nC:\\Users\\me\\images\\a.png,3\nC:\\Users\\me\\images\\b c.png,0\n",
        "file,label\nIMAGES/A.png,3\nImages/b c.png,0\n",
        "file,label\n/home/me/Set/Images/a.png,3\n/home/me/Set/Images/b c.png,0\n",
        "Pets, checked\n\nimage_id\tlabel\tnote\na\t3\tx, y\nb c\t0\t\n",
        "My pets\n\na.png;3\nb c.png;0\n",
        "file,label\n{root}/images/a.png,3\n{root}/images/b c.png,0\n",
    ],
)
def test_tables_as_people_save_them(put, tmp_path, text):
    root = tmp_path / "set"
    table = put("set/labels.csv", text.format(root=root))
    assert labels(read(table)) == labels(read(root)) == {"images/a.png": 3, "images/b c.png": 0}
    assert labels(read(root / "images", labels=table)) == {"a.png": 3, "b c.png": 0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\na.png,1\nz.png,1\n", "line 3: .*z.png does not exist"),
        ("file,label\na.png,1\na.png,2\n", "line 3: .* '2' here, and '1' above"),
        ("file,label\na.png,\nb c.png,1\n", "line 2 has no label"),
        ("a.png,\nb c.png,1\n", "line 1 has no label"),
        ("file,label\na.png,1\nb c.png,N/A\n", "line 3: 'N/A' is not a class index"),
        ("file,label\na.png,-1\nb c.png,0.5\n", "line 2: '-1' is not a class index"),
        ("file,label\na.png,1\nb c.png,10\n", "line 3: class 10 is outside 0..9"),
        ("file,label\na.png,cat\nb c.png,dog\n", "2 classes .* model has 10"),
        ("file,label\na.png,tench, Tinca\n", "line 2 has 3 cells"),
        ('file,label\na.png,"cat\nb c.png,dog\n', "line 2: a quotation mark"),
        ("file,label\na.png,cat\nb c.png,Cat\n", "line 3: 'Cat' may be the same class"),
        ("a.png,1,2\n", "which column"),
        ("file,label,label\na.png,1,2\n", "several columns"),
        ("file,class,xmin\na.png,1,2\n", "COCO JSON"),
        ("file,label\n", "needs a column"),
        ("file,label\na.png,café\n".encode("cp1252"), "line 2: .* UTF-8"),
        ("file,label\n1.wav,yes\n", "kind="),
        ("file,text\n1.wav,\n2.wav,\n", "line 2 has no label"),
        ("file,text\n1.wav,a b\n2.wav\n", "line 3 has no label"),
        ("file,label\n1.wav,1\n2.wav,\n", "line 3 has no label"),
    ],
)
def test_faults_name_the_line(put, text, message):
    with pytest.raises(ValueError, match=message):
        read(put("set/labels.csv", text)).for_model(None, 10)


@pytest.mark.parametrize("header", ["", "audio,text\n", "file,label\n"])
@pytest.mark.parametrize("empty", ["", '""', " "])
def test_a_clip_without_speech_has_an_empty_transcript(put, header, empty):
    assert labels(read(put("set/labels.csv", f"{header}1.wav,{empty}\n2.wav,a b\n"))) == {"1.wav": "", "2.wav": "a b"}


def test_names(put):
    table = put("set/labels.csv", "file,class\na.png,dog\nb c.png,cat\n")
    assert read(table).class_names == ["cat", "dog"]
    assert labels(read(table, classes=["dog", "x", "cat"])) == {"images/a.png": 0, "images/b c.png": 2}


def test_a_named_folder_is_the_only_place_looked_in(put, tmp_path):
    table = put("set/labels.csv", f"file,label\n{tmp_path}/set/images/a.png,1\n")
    copy = put("attacked/a.png")
    assert [entry.path for entry in read(copy.parent, labels=table).entries] == [copy]
    with pytest.raises(ValueError, match="does not exist"):
        read(put("other/z.png").parent, labels=table)


def test_doubt_about_the_folder_or_the_table(put, tmp_path):
    put("x/one/a.png"), put("x/two/a.png")
    put("x/credits.csv", "file,author\none/a.png,me\n")
    assert labels(read(tmp_path / "x")) == {"one/a.png": 0, "two/a.png": 1}
    with pytest.raises(ValueError, match="any of"):
        read(put("x/labels.csv", "file,label\na.png,1\n"))
    put("x/more.csv", "file,label\na.png,1\n")
    with pytest.raises(ValueError, match=r"labels\.csv, more\.csv"):
        read(tmp_path / "x")


def test_unlisted_files_are_noted_and_names_stay_inside(put):
    dataset = read(put("lists/labels.csv", "file,label\n../set/images/a.png,1\n"))
    assert labels(dataset) == {"a.png": 1}
    assert "does not list them: b c.png" in dataset.notes[-1]


words = st.lists(st.text("ab,;|\"'é", min_size=1, max_size=5), min_size=1, max_size=3).map(" ".join)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.tuples(words, words), st.sampled_from(",;\t|"), st.booleans(), st.sampled_from([1, -1]))
def test_what_the_csv_module_writes_is_read_back(put, texts, delimiter, header, step):
    rows = [("audio", "text")] * header + [("1.wav", texts[0]), ("2.wav", texts[1])]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(row[::step] for row in rows)
    assert labels(read(put("set/labels.csv", text.getvalue()), "speech")) == {"1.wav": texts[0], "2.wav": texts[1]}


def test_imagenet(data):
    with (data / "imagenet/labels.csv").open(encoding="utf-8") as file:
        expected = {row["file"]: int(row["label"]) for row in csv.DictReader(file)}
    assert labels(read(data / "imagenet").for_model(None, 1000)) == expected
