"""List, CSV and JSON Lines files as people save them."""

import bz2
import gzip
import lzma
import math

import pytest

from dataservice_client.errors import AccessDenied, ConfigError, DecodeError
from tests.sources.making import build, png, rows, write

LIST = "img/a.jpg\t0\nimg/img (2).jpg\t3\nimg/猫, 犬.png\t12\n"
TABLE = 'id,name,score,code\n1,Ann Lee,1.5,007\n2,"Bo ""B"", Jr",-2.25,012\n3,猫,10.0,345\n'
RECORDS = '{"text": "Zoë", "ids": [1, 2], "code": "007"}\n{"text": " b ", "ids": [3], "code": "1"}\n'

SAVED = {
    "clean": lambda text: text,
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n  \n"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "no last newline": lambda text: text.rstrip("\n"),
}
LISTS = {
    "space": lambda text: text.replace("\t", " "),
    "comma": lambda text: text.replace("\t", ","),
    "semicolon": lambda text: text.replace("\t", " ; "),
    "quoted": lambda text: text.replace("img/", '"img/').replace("\t", '",'),
    "backslashes": lambda text: text.replace("img/", ".\\img\\"),
    "header": lambda text: "path\tlabel\n" + text,
    "title and header": lambda text: "Training set 2024\n\nfile name,class\n" + text,
    "empty column": lambda text: text.replace("\n", "\t\n"),
}
TABLES = {
    "semicolons": lambda text: text.replace(",", ";").replace('""; ', '"", '),
    "decimal commas": lambda text: text.replace(",", ";").replace('""; ', '"", ').replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t").replace('""\t', '"",'),
    "title": lambda text: "Scores for March\n\n" + text,
    "padded title": lambda text: "Scores,,,\n,,,\n" + text,
    "declared delimiter": lambda text: "sep=,\n" + text,
    "spaces around cells": lambda text: text.replace("1,Ann Lee,", "1 , Ann Lee , "),
    "empty column": lambda text: text.replace("\n", ",\n"),
    "joined files": lambda text: text.replace("\n3,", "\n\ufeffid,name,score,code\n3,"),
}


@pytest.fixture
def read(context, tmp_path):
    write(tmp_path, {"img/a.jpg": png(1), "img/img (2).jpg": png(2), "img/猫, 犬.png": png(3)})

    def read(kind, text, **args):
        write(tmp_path, {"file": text})
        return rows(build(context, kind, path="file", **args))

    return read


@pytest.mark.parametrize("form", SAVED | LISTS)
def test_a_list_reads_the_same_however_it_was_saved(read, form):
    expected = [{"image": 1, "label": 0}, {"image": 2, "label": 3}, {"image": 3, "label": 12}]
    assert read("ListFile", (SAVED | LISTS)[form](LIST)) == expected


@pytest.mark.parametrize("form", SAVED | TABLES)
def test_a_table_reads_the_same_however_it_was_saved(read, form):
    assert read("Csv", (SAVED | TABLES)[form](TABLE)) == [
        {"id": 1, "name": "Ann Lee", "score": 1.5, "code": "007"},
        {"id": 2, "name": 'Bo "B", Jr', "score": -2.25, "code": "012"},
        {"id": 3, "name": "猫", "score": 10.0, "code": "345"},
    ]


@pytest.mark.parametrize(
    "pack", [str.encode, *(lambda text, m=m: m.compress(text.encode()) for m in (gzip, bz2, lzma))]
)
@pytest.mark.parametrize("form", SAVED)
def test_json_lines_read_the_same_however_they_were_saved(read, form, pack):
    expected = [{"text": "Zoë", "ids": [1, 2], "code": "007"}, {"text": " b ", "ids": [3], "code": "1"}]
    assert read("Jsonl", pack(SAVED[form](RECORDS))) == expected


def test_zstandard_files_are_read(read):
    pyarrow = pytest.importorskip("pyarrow")
    for kind, text in (("Csv", TABLE), ("Jsonl", RECORDS)):
        assert read(kind, pyarrow.compress(text.encode(), "zstd", asbytes=True)) == read(kind, text)


@pytest.mark.parametrize(
    ("kind", "text", "line", "cause"),
    [
        ("ListFile", LIST + "\nimg/a.jpg\n", 5, "no label"),
        ("ListFile", LIST + "img/a.jpg\t1\t2\n", 4, "3 fields"),
        ("ListFile", LIST + "img/a.jpg,5,000\n", 4, "3 fields"),
        ("ListFile", "img/a.jpg copy.jpg 3\n", 1, "unclear"),
        ("ListFile", LIST * 2 + "img/a.jpg\t3x\n", 7, "'3x' is not a plain integer"),
        ("ListFile", LIST.encode("shift-jis"), 3, "UTF-8"),
        ("ListFile", LIST.encode("utf-16"), 1, "UTF-8"),
        ("Csv", TABLE + "\n4,Dee,1.0\n", 6, "3 fields"),
        ("Csv", TABLE + "4,Dee, Jr,1.0,1\n", 5, "5 fields"),
        ("Csv", TABLE + '4,"Dee,1.0,1\n5,Eve,1.0,1\n', 5, "quotes"),
        ("Csv", TABLE + "4,Dee,#DIV/0!,1\n", 5, "#DIV/0!"),
        ("Csv", TABLE + "Total,,9.25,\n", 5, "'Total'"),
        ("Csv", "1,2\n3,4\n", 1, "not a header"),
        ("Csv", "a,a\n3,4\n", 1, "named 'a'"),
        ("Csv", "a;b\nx;1,234\ny;5,678\n", 2, "decimal"),
        ("Csv", "text\nhello, world\ngood, bye\n", 1, "may be a title"),
        ("Csv", TABLE.encode("shift-jis"), 4, "UTF-8"),
        ("Jsonl", RECORDS + '\n{"text": \n', 4, "not JSON"),
        ("Jsonl", RECORDS + "[1]\n", 3, "one object"),
        ("Jsonl", "[\n{}\n]\n", 1, "array"),
        ("Jsonl", RECORDS.encode("latin-1"), 1, "UTF-8"),
    ],
)
def test_a_line_that_cannot_be_read_in_one_way_is_named_with_its_cause(read, kind, text, line, cause):
    with pytest.raises(ConfigError, match=f"file, line {line}: .*{cause}"):
        read(kind, text)


@pytest.mark.parametrize(
    ("labels", "args", "expected"),
    [
        (["007", "12", "3"], {}, ["007", "12", "3"]),
        (["Hello, world", "12", '"$5"'], {}, ["Hello, world", "12", '"$5"']),
        (["-1", "12", "3"], {}, [-1, 12, 3]),
        (["007", "12.0", "3"], {"label_type": "int"}, [7, 12, 3]),
        (["0.5", "12", "3e2"], {"label_type": "float"}, [0.5, 12.0, 300.0]),
        (["1", "2", "3"], {"label_type": "text"}, ["1", "2", "3"]),
        (["dog", "cat", "dog"], {"classes": ["cat", "dog"]}, [1, 0, 1]),
    ],
)
def test_labels_are_numbers_only_if_they_plainly_are_or_are_asked_to_be(read, labels, args, expected):
    found = read("ListFile", "".join(f"img/a.jpg\t{label}\n" for label in labels), **args)
    assert [repr(row["label"]) for row in found] == list(map(repr, expected))


def test_lists_in_several_folders_each_start_from_their_own(context, tmp_path):
    write(tmp_path, {"a/l.txt": "x.png\n", "a/x.png": png(1), "b/l.txt": "x.png\n../a/x.png", "b/x.png": png(2)})
    source = build(context, "ListFile", path=["a/l.txt", "b/l.txt"])
    assert rows(source) == [{"image": 1}, {"image": 2}, {"image": 1}] and "b/l.txt, line 2" in source.locate(2)


def test_a_missing_image_keeps_its_row_but_a_wrong_root_is_an_error_at_once(read, context, tmp_path):
    write(tmp_path, {"l.txt": "img/first\t4\n" + LIST})
    source = build(context, "ListFile", path="l.txt")
    assert len(source) == 4
    with pytest.raises(DecodeError, match="img/first does not exist"):
        source.read(0)
    with pytest.raises(ConfigError, match="Set root"):
        read("ListFile", LIST, root="img")


@pytest.mark.parametrize("entry", ["../secret.png", "@/secret.png", "link/secret.png", "a/../../secret.png"])
@pytest.mark.parametrize(
    ("kind", "text"), [("ListFile", "a.png\n%s"), ("Csv", "image\na.png\n%s"), ("Jsonl", '{"image": "%s"}')]
)
def test_a_request_cannot_leave_its_root_by_a_listed_path(request_context, tmp_path, kind, text, entry):
    write(tmp_path, {"secret.png": png(9), "root/a.png": png(1), "root/f": text % entry.replace("@", str(tmp_path))})
    (tmp_path / "root/link").symlink_to(tmp_path)
    with pytest.raises(AccessDenied):
        build(request_context, kind, path="root/f")


def test_cells_keep_what_they_say(read):
    text = 'a,b,c,d,e,f\n" x\n\ny ",1,1.5,true,12345678901234567890,+44\nNA,,N/A,FALSE,1,7\n'
    first, second = read("Csv", text)
    assert first == {"a": " x\n\ny ", "b": 1, "c": 1.5, "d": True, "e": "12345678901234567890", "f": "+44"}
    assert math.isnan(second.pop("c")) and second == {"a": "NA", "b": None, "d": False, "e": "1", "f": "7"}


def test_arguments_settle_what_a_table_leaves_open(read):
    assert read("Csv", "1,2\n3,4\n", names=["a", "b"], types={"b": "text"}) == [{"a": 1, "b": "2"}, {"a": 3, "b": "4"}]
    assert read("Csv", "0,1\n3,4\n", header=True, columns=["1"]) == [{"1": 4}]
    assert [read("Csv", "a;b\nx;1,234\n", decimal=mark)[0]["b"] for mark in ",."] == [1.234, 1234]
    assert read("Csv", "a;b\n1;2,5\n", types={"a": "float", "b": "float"}) == [{"a": 1.0, "b": 2.5}]
    assert read("Csv", "Made by, me\na,b\n1,2\n", skip_lines=1) == [{"a": 1, "b": 2}]
    with pytest.raises(ConfigError, match=r"line 3: .*'x'.* int"):
        read("Csv", "a,b\n1,1\nx,2\n", types={"a": "int"})
    with pytest.raises(ConfigError, match="score"):
        read("Csv", TABLE, columns=["scor"])


def test_a_column_of_paths_gives_images(read):
    assert read("Csv", "label,image\n4,img\\a.jpg\n") == [{"image": 1, "label": 4}]
    assert read("Jsonl", '{"file_name": "a.jpg"}', root="img") == [{"image": 1, "file_name": "a.jpg"}]
    assert read("Csv", "shot,n\nimg/a.jpg,1\n", image_column="shot", columns=["n"]) == [{"image": 1, "n": 1}]
    assert read("Csv", "path,n\nabsent.jpg,1\n", image_column=False) == [{"path": "absent.jpg", "n": 1}]


def test_an_unchecked_bad_line_is_a_bad_sample(context, tmp_path):
    write(tmp_path, {"r.jsonl": "oops\n" + RECORDS})
    source = build(context, "Jsonl", path="r.jsonl", check=False, columns=["code"])
    assert source[1] == {"code": "007"}
    with pytest.raises(DecodeError, match="line 1"):
        source.read(0)
