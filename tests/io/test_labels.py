"""Labels and categories: markers of missing values, signs, spellings and class counts."""

import unicodedata

import pytest

from tests.helpers import read_columns

MARKERS = [
    "NA",
    "n/a",
    "unknown",
    "Unlabeled",
    "?",
    "-",
    "None",
    "NULL",
    "nan",
    "<NA>",
    "-1",
    "-999",
]


@pytest.mark.parametrize("marker", MARKERS)
def test_a_missing_marker_is_refused_until_it_is_listed(marker):
    columns = {"y": ["1", "2", marker]}
    with pytest.raises(ValueError, match="missing_labels"):
        read_columns(columns, label="y")
    graph = read_columns(columns, label="y", missing_labels=[marker])
    assert graph.class_names == ["1", "2"]
    assert graph.data.y.tolist() == [0, 1, -1]
    assert read_columns(columns, schema=graph.schema).data.y.tolist() == [0, 1, -1]
    assert read_columns(columns, label="y", missing_labels=[]).class_names == ["1", "2", marker]


def test_a_marker_in_a_list_of_labels():
    columns, options = {"y": ["p|q", "q", "NA"]}, {"label": "y", "label_separator": "|"}
    with pytest.raises(ValueError, match="missing_labels"):
        read_columns(columns, **options)
    graph = read_columns(columns, missing_labels="na", **options)
    assert graph.data.y.tolist() == [[1, 1], [0, 1], [-1, -1]]


@pytest.mark.parametrize("labels", [["-1", "+1"], [-1.0, 1.0], ["+", "-"], [-2, -1, 0]])
def test_signed_labels_are_classes(labels):
    graph = read_columns({"y": labels}, label="y")
    assert sorted(graph.data.y.tolist()) == list(range(len(labels)))


def test_signed_label_columns():
    signed = read_columns({"a": [1, -1, None], "b": [-1, 1, 1]}, label=["a", "b"])
    assert signed.data.y.tolist() == [[1, 0], [0, 1], [-1, 1]]
    columns = {"a": [1, -1, 0], "b": [0, 1, 1]}
    with pytest.raises(ValueError, match=r"'a'.*missing_labels"):
        read_columns(columns, label=["a", "b"])
    graph = read_columns(columns, label=["a", "b"], missing_labels=[-1])
    assert graph.data.y.tolist() == [[1, 0], [-1, 1], [0, 1]]


SPELLINGS = [
    ("red", "Red"),
    ("0", "0.0"),
    ("1", "+1"),
    (">50K", ">50K."),
    ("k\u00f6ln", "KO\u0308LN"),
    ("ab", "\uff41\uff42"),
]


@pytest.mark.parametrize(("first", "second"), SPELLINGS)
def test_spellings_of_a_label_are_one_class(first, second):
    graph = read_columns({"y": [first, second, "zebra"]}, label="y")
    assert graph.class_names == [first, "zebra"]
    assert graph.data.y.tolist() == [0, 0, 1]
    later = read_columns({"y": ["ZEBRA", second]}, schema=graph.schema)
    assert later.class_names == [first, "zebra"]
    assert later.data.y.tolist() == [1, 0]


@pytest.mark.parametrize(("first", "second"), SPELLINGS)
def test_spellings_of_a_category_are_one_feature(first, second):
    graph = read_columns({"c": [first, second, "zebra"]}, categorical="c")
    assert graph.data.x.tolist() == [[1, 0], [1, 0], [0, 1]]
    assert read_columns({"c": ["Zebra", second]}, schema=graph.schema).data.x.tolist() == [
        [0, 1],
        [1, 0],
    ]


def test_equal_numbers_are_one_class_but_codes_with_leading_zeros_are_not():
    labels = ["3.1", "3.10", "7", "7e0", "007"]
    assert read_columns({"y": labels}, label="y").class_names == ["7", "007", "3.1"]


@pytest.mark.parametrize("marker", ["\\N", "#VALUE!", "<NA>", "-999", "not_available", "NaT"])
def test_markers_of_other_programs_are_refused(marker):
    with pytest.raises(ValueError, match="missing_labels"):
        read_columns({"y": ["a", "b", "a", marker]}, label="y")


def test_words_match_across_unicode_forms():
    texts = ["caf\u00e9 cr\u00e8me", "th\u00e9 vert"]
    graph = read_columns({"t": texts}, text="t")
    decomposed = [unicodedata.normalize("NFD", text) for text in texts]
    assert read_columns({"t": decomposed}, schema=graph.schema).data.x.equal(graph.data.x)


def test_too_many_classes_for_the_rows_is_named_accurately():
    labels = [f"c{row % 150}" for row in range(250)]
    with pytest.raises(ValueError, match="150 different labels in 250 rows") as error:
        read_columns({"y": labels}, label="y")
    assert "10,000" not in str(error.value)
    schema = read_columns({"y": labels * 4}, label="y").schema
    assert len(read_columns({"y": labels}, schema=schema).data.y.unique()) == 150
