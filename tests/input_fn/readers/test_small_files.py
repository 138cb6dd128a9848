import pytest

from feature_builder.errors import InputError


def write(folder, texts):
    for number, text in enumerate(texts):
        (folder / f"{number:02}.csv").write_text(text)


def test_small_files_share_a_block_and_keep_their_places(load, tmp_path):
    write(tmp_path, [f"label,ad\n1,a{n}\n0,b{n}" + "\n" * (n % 2) for n in range(30)])
    log = load(tmp_path)
    assert len(log.blocks) == 1
    assert [row["ad"] for row in log.rows] == [f"{x}{n}" for n in range(30) for x in "ab"]
    assert log.places == [f"{tmp_path}/{n:02}.csv line {x}" for n in range(30) for x in (2, 3)]


def test_a_file_of_another_layout_is_read_by_its_own(load, tmp_path):
    texts = ["label,ad\n1,a\n", "ad,label\nb,0\n", "label;ad\n1;c\n", 'label,ad\n0,"d\ne"\n\n1,f\n']
    write(tmp_path, [*texts, "label,ad\n0,g\n"])
    rows = [(row["label"], row["ad"]) for row in load(tmp_path).rows]
    assert rows == [("1", "a"), ("0", "b"), ("1", "c"), ("0", "d\ne"), ("1", "f"), ("0", "g")]


def test_a_bad_row_is_named_by_its_own_file(load, tmp_path):
    write(tmp_path, ["label,ad\n1,a\n", "label,ad\n0,b\n1,c,more\n0,d\n", "label,ad\n1,e\n"])
    with pytest.raises(InputError, match=r"01\.csv line 3"):
        load(tmp_path)
