import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import DataError
from orchestrator.data.layouts.records import Pair
from orchestrator.data.tally import Tally
from tests.data.helpers import cells_of, records_of, written

CLEAN = [Pair("a, b", "007"), Pair("NA", "no")]


@given(
    rows=st.lists(st.tuples(*[st.text('ab ,;|"\t\n\\é😀', max_size=6)] * 2).filter(lambda row: "".join(row).strip())),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_csv_writer_writes_comes_back(tmp_path_factory, rows, delimiter, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("prompt", "completion"), *rows])
    assert records_of(written(tmp_path_factory.getbasetemp() / "any.csv", text.getvalue()), quoted=True) == rows


@pytest.mark.parametrize(
    "text",
    [
        "prompt;completion\na, b;007\nNA;no",
        'Prompt ,COMPLETION\n"a, b",007\nNA,no\n',
        'prompt, completion\n"a, b", "007"\nNA, no\n',
        'prompt,completion,\n"a, b",007,\n\n  \nNA,no,\n,,\n',
        ',completion,prompt\n0,007,"a, b"\n1,no,NA\n',
        "sep=;\nprompt;completion\na, b;007\nNA;no\n",
    ],
)
def test_tables_as_spreadsheets_save_them_give_the_clean_rows(tmp_path, text):
    assert records_of(written(tmp_path / "a.csv", text)) == CLEAN


def test_lines_above_the_header_and_repeated_headers_are_skipped_and_counted(tmp_path):
    text = 'Export of May, "final\n\nBy;me\nprompt;completion\na, b;007\nprompt;completion\nNA;no\n'
    path, tally = written(tmp_path / "a.csv", text), Tally()
    assert [Pair(**cells) for cells in cells_of(path, tally)] == CLEAN
    assert tally.places == {"above_header": [(0, 1), (0, 3)], "repeated_header": [(0, 6)]}


@pytest.mark.parametrize("text", ["a, b;007\nNA;no\n", '"a, b",007\nNA,no\n', "prompt;completion\na, b;007\nNA;no"])
def test_columns_name_the_cells_of_a_file_without_header(tmp_path, text):
    path = written(tmp_path / "a.csv", text)
    delimiter = ";" if ";" in text else None
    assert records_of(path, columns=["prompt", "completion"], delimiter=delimiter) == CLEAN


def test_a_file_without_header_is_not_taken_to_have_one(tmp_path):
    with pytest.raises(DataError, match=r"no column 'question'.*'NA', 'no'.*no header"):
        records_of(written(tmp_path / "a.csv", "NA,no\nb,c\n"), prompt="{question}")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("a,b,c", "'c'. does not match the 2 columns"),
        ("a", "does not match the 2"),
        ('"never closed,b', "quotation mark"),
    ],
)
def test_a_bad_row_is_named_by_the_line_on_which_it_begins(tmp_path, line, reason):
    with pytest.raises(DataError, match=rf"a\.csv, line 4: .*{reason}"):
        cells_of(written(tmp_path / "a.csv", f'prompt,completion\n"two\nlines",b\n{line}\nc,d\n'))


def test_two_columns_of_one_name_are_refused(tmp_path):
    with pytest.raises(DataError, match="line 1: two columns are called 'prompt'"):
        cells_of(written(tmp_path / "a.csv", "prompt,completion,prompt\na,b,c\n"))


@pytest.mark.parametrize(
    "text",
    [
        'prompt\tcompletion\n"open\tx\nclosed"\ty\n',
        'prompt,completion\n"never came,a\na bolt of 3",b\n',
        'prompt,completion\nnever came,"\ntoo slow,"\n',
        'completion,prompt\na,"never came\nb,a bolt of 3"\n',
        'prompt,completion\n"never came, a\na bolt of 3", b\nbye, c\n',
        'prompt,note,completion\n"never came,,a\na bolt of 3",,b\nbye,,c\n',
        'prompt,completion\n"never came,a\na bolt of 3",b\n"two\nlines",a\nbye,b\n',
        'prompt,completion\n"never came,a\na bolt of 3",b\n"two\nlines",c\na nut of 2",d\n',
    ],
)
def test_two_rows_that_stray_quotes_would_join_are_refused(tmp_path, text):
    with pytest.raises(DataError, match=r"line 2: .*closes it on line 3"):
        cells_of(written(tmp_path / "a.csv", text))


@pytest.mark.parametrize("rest", ['too slow\na bolt of 3"\nbye', 'it says"\na nut of 2" is missing'])
def test_stray_quotes_in_a_single_column_are_refused(tmp_path, rest):
    path = written(tmp_path / "a.csv", f'text\nhello\n"never came\n{rest}\n')
    with pytest.raises(DataError, match=r"line 3: .*quoted: false"):
        cells_of(path, task="text")
    assert cells_of(path, task="text", quoted=False)[1] == {"text": '"never came'}


@pytest.mark.parametrize(
    ("text", "is_in_doubt"),
    [
        ('text\n"roses are red\nviolets are blue"\nbye\n', True),
        ('text\n"one\nand\n2"\n"yes, please"\n', False),
        ('text\tid\n"two\nlines"\t1\nbye\t2\n', False),
        ('text,id\n"1,000\n2,000\nin all",1\n"two\nlines",2\n', True),
        ('text,id\n"yes,please\n",1\nbye,1\n', False),
        ('text,id\n"a,""b""\nc",1\nbye,2\n', False),
    ],
)
def test_a_cell_of_several_lines_is_read_and_named_only_if_it_may_be_rows(tmp_path, text, is_in_doubt):
    tally = Tally()
    assert len(cells_of(written(tmp_path / "a.csv", text), tally, task="text")) == 2
    assert tally.places == ({"joined_lines": [(0, 2)]} if is_in_doubt else {})


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("between", [["where is it,c", "", "too slow,d"], ["too slow,d"], []])
def test_stray_quotes_that_would_swallow_rows_are_refused(tmp_path, delimiter, between):
    lines = ["prompt,completion", "hello,a", '"never came,a', *between, 'a bolt of 3",b', "bye,b"]
    path = written(tmp_path / "a.csv", "\n".join(lines).replace(",", delimiter))
    with pytest.raises(DataError, match=rf"line 3: .*closes it on line {4 + len(between)}.*quoted: false"):
        cells_of(path)
    assert len(cells_of(path, quoted=False)) == 4 + len(list(filter(None, between)))
    assert len(cells_of(path, quoted=True)) == 3


def test_prose_of_several_lines_with_commas_is_one_cell(tmp_path):
    text, tally = 'prompt,completion\n"Hello, Bob\nhow are you",a\n"one\ntwo,three\nfour",b\n', Tally()
    assert len(cells_of(written(tmp_path / "a.csv", text), tally)) == 2 and not tally.places


def test_a_cell_may_be_larger_than_the_csv_module_allows_by_default(tmp_path):
    assert records_of(written(tmp_path / "a.csv", f"prompt,completion\n{'a' * 200_000},b\n")) == [("a" * 200_000, "b")]
