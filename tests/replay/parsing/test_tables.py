import pytest

from replay.calendars import Calendar
from replay.errors import InputError
from replay.parsing.tables.reader import read_table
from replay.times import to_ns


def read_orders(tmp_path, text):
    (path := tmp_path / "orders.csv").write_text(text)
    return read_table(path, times=["time"], numbers=["quantity", "weight"], texts=["instrument"])


def test_read_table_normalizes_the_named_columns_and_keeps_the_others(tmp_path):
    parser = read_orders(
        tmp_path,
        "My orders\n\nTime;Instrument;Quantity;Note;\n"
        "31.01.2024 14:00;US:A;1.500;first;\n;;;;\n01.02.2024 14:00;US:A;-250,5;;\n",
    )
    assert parser.frame.columns == ["time", "instrument", "quantity", "Note", "line"]
    assert parser.frame["line"].to_list() == [4, 6]
    assert parser.parse_floats("quantity").to_list() == [1500, -250.5]
    assert parser.parse_times("time", Calendar(), None).ns[1] == to_ns("2024-02-01T14:00Z")


def test_read_table_of_a_header_alone_has_no_rows(tmp_path):
    assert read_orders(tmp_path, "time,instrument,weight\n").frame.shape == (0, 4)


def test_read_table_errors_name_the_line_and_the_header(tmp_path):
    with pytest.raises(InputError, match="line 2, column Quantity: 'ten' is not a number"):
        read_orders(tmp_path, "time,instrument,Quantity\n2024-01-02,US:A,ten\n")
    with pytest.raises(InputError, match="two columns for time"):
        read_orders(tmp_path, "time,Time,instrument\n2024-01-02,2024-01-03,US:A\n")


@pytest.mark.parametrize(
    ("row", "message"),
    [("2024-01-02,US:A,1,000", "line 2.*a cell too many"), ("2024-01-02;US:A;1.000", "--decimal")],
)
def test_read_table_rejects_a_number_that_may_be_a_thousand_times_larger(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        read_orders(tmp_path, row[10].join(["time", "instrument", "quantity"]) + f"\n{row}\n")


def test_read_table_takes_a_comma_for_a_thousands_separator_in_comma_separated_text(tmp_path):
    parser = read_orders(tmp_path, 'time,instrument,quantity\n2024/02/01 14:00:00,US:A,"1,500"\n')
    assert parser.frame["quantity"].to_list() == [1500]
