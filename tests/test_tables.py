import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orthokeep import InputError
from orthokeep.io.tables import read_table, write_table


@given(
    st.lists(st.floats(-1e5, 1e5).map(lambda x: round(x, 4)), min_size=1, max_size=5),
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ","), (",", ",")]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.booleans(),
)
def test_numbers_survive_any_way_of_saving(tmp_path_factory, values, marks, end, encoding, title):
    path = tmp_path_factory.mktemp("table") / "a.csv"
    rows = [["Week 3, é"], []] * title + [["Name", "Mass (kg)"]]
    rows += [["a; b", f"{value:.4f}".replace(".", marks[1])] for value in values]
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=marks[0], lineterminator=end).writerows(rows)
    table = read_table(path, ["name", "mass"])
    assert [table.number(row, "mass") for row in table.rows] == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,mass\n1,1,5\n", "line 2: has more cells"),
        ('time,mass\n1,"1,250"\n', "line 2: .*may mark thousands"),
        ("time;mass\n1;n/a\n", "line 2: mass is 'n/a'"),
        ("time,mass\n03/04/2026 10:00,1\n", "the day or the month may come first"),
        ("time,mass\nsoon,1\n", "line 2: time is 'soon'"),
        ("time,mass\n46095.3334490741,1\n", "may be seconds or a spreadsheet's date"),
        ("time,mass\n23:59:59,1\n00:00:00,1\n", "may pass midnight"),
        ("when,mass\n1,1\n", "no header row"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(text, message, tmp_path):
    def read():
        table = read_table(tmp_path / "a.csv", ["time", "mass"])
        return table.seconds(["time"]), table.number(table.rows[0], "mass")

    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=rf"a\.csv: .*{message}"):
        read()


def test_a_name_never_becomes_a_formula(tmp_path):
    write_table(tmp_path / "a.csv", ["name", "value"], [["=1+1", -2]])
    assert (tmp_path / "a.csv").read_text("utf-8-sig").splitlines()[1] == "'=1+1,-2"


@pytest.mark.parametrize("written", ["1,250,000.5", "1.250.000,5", "1 250 000,5", "1'250'000.5"])
def test_thousands_that_are_set_apart_beyond_doubt_are_read(tmp_path, written):
    (tmp_path / "t.csv").write_text(f"mass;other\n{written};x", "utf-8")
    table = read_table(tmp_path / "t.csv", ["mass"])
    assert table.number(table.rows[0], "mass") == 1_250_000.5


def test_a_unicode_minus_a_unit_and_dates_with_spaces_are_read(tmp_path):
    text = "time;mass\n12 03 2026 23:59;\u22120,5 kg\n13 03 2026 00:00;1,5e\u22122\n"
    (tmp_path / "t.csv").write_text(text, "utf-8")
    table = read_table(tmp_path / "t.csv", ["time", "mass"])
    assert [table.amount(row, "mass") for row in table.rows] == [(-0.5, "kg"), (0.015, "")]
    assert table.seconds(["time"])[0] == [[1773359940], [1773360000]]
