import math

from lossbook.store.formatting import change, counted, number, percent, size


def test_numbers_read_as_a_person_would_write_them():
    values = (None, math.inf, 0, 21.32198, 154_321.5, 0.000012345, 2.5e17)
    assert list(map(number, values)) == ["-", "inf", "0", "21.322", "154,322", "0.000012345", "2.50e17"]
    assert list(map(change, (1, 1.11, 0.995, 1.0002, 1541))) == ["0%", "+11.00%", "-0.50%", "+0.020%", "×1,541"]
    assert list(map(size, (0, 999, 999_990, 269_060_552))) == ["0 B", "999 B", "1.0 MB", "269.1 MB"]
    assert (percent(0.375), percent(1540, 0)) == ("37.5%", "154,000%")
    assert [counted(count, "{row has|rows have}") for count in (1, 1200)] == ["1 row has", "1,200 rows have"]
