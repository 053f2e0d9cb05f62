from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import loadmaster as lm
from loadmaster import units
from loadmaster.errors import InputError

GIB = 2**30


class Indexable:
    def __index__(self):
        return 7


def count(value, what="n"):
    return units.parse_count(value, what, most=10**18)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (8, 8),
        (8.0, 8),
        (Indexable(), 7),
        (" 8 ", 8),
        ("8.0", 8),
        ("1e9", 10**9),
        ("1.5E+3", 1500),
        ("8_192", 8192),
        ("8,192", 8192),
        ("1 048 576", 2**20),
        ("15T", 15 * 10**12),
        ("300b", 300 * 10**9),
        ("1.1B", 1_100_000_000),
        ("4 M", 4_000_000),
        ("9007199254740993", 2**53 + 1),
    ],
)
def test_counts(value, expected):
    assert count(value) == expected
    assert type(count(value)) is int


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (True, "n must be a whole number, not True"),
        (None, "whole number, not None"),
        (1.5, "whole number, not 1.5"),
        (float("nan"), "whole number, not nan"),
        (float("inf"), "whole number, not inf"),
        ("", "whole number"),
        ("8,16", "whole number"),
        ("8 16", "whole number"),
        ("8GB", "whole number"),
        ("1e999999999", "whole number"),
        (0, "at least 1, not 0"),
        ("-8", "at least 1"),
        ("1e999", "at most 1,000,000,000,000,000,000"),
        pytest.param(10**5000, "at most", id="huge"),
        pytest.param(Fraction(10**400, 3), "n must be", id="huge fraction"),
        ("8k", "could mean 8000 or 8192"),
        ("1,500B", "thousands or decimals"),
    ],
)
def test_bad_counts(value, message):
    with pytest.raises(InputError, match=message):
        count(value)


@pytest.mark.parametrize(
    ("parse", "value", "expected"),
    [
        (units.parse_number, 2, 2.0),
        (units.parse_number, "2.50", 2.5),
        (units.parse_number, "2,50", 2.5),
        (units.parse_number, "1,234.5", 1234.5),
        (units.parse_number, "-.5e-2", -0.005),
        (units.parse_bytes, "80GB", 80 * 10**9),
        (units.parse_bytes, "80 GiB", 80 * GIB),
        (units.parse_bytes, "80gb", 80 * 10**9),
        (units.parse_bytes, "80Gi", 80 * GIB),
        (units.parse_bytes, "81559MiB", 81559 * 2**20),
        (units.parse_bytes, "1e9 bytes", 10**9),
        (units.parse_rate, "400Gbps", 50e9),
        (units.parse_rate, "400gbps", 50e9),
        (units.parse_rate, "400 Gb/s", 50e9),
        (units.parse_rate, "400 gbit/s", 50e9),
        (units.parse_rate, "50GB/s", 50e9),
        (units.parse_rate, "50 GBps", 50e9),
        (units.parse_rate, "3.35TB/s", 3.35e12),
        (units.parse_rate, "1 GiB/s", GIB),
        (units.parse_flops, "989 TFLOP/s", 989e12),
        (units.parse_flops, "2.25pflops", 2.25e15),
        (units.parse_power, "700W", 700),
        (units.parse_power, "1.2 kW", 1200),
    ],
)
def test_quantities(parse, value, expected):
    assert parse(value, "x") == expected


def test_memory_makers_gigabytes_are_binary():
    assert units.parse_bytes("80GB", "x", binary=True) == 80 * GIB


@pytest.mark.parametrize(
    ("parse", "value", "message"),
    [
        (units.parse_number, "nan", "finite number"),
        (units.parse_number, "1e999", "finite number"),
        (units.parse_number, False, "finite number"),
        (units.parse_number, "2 EUR", "no unit"),
        (units.parse_number, "1,234", "write 1234 or 1.234"),
        (units.parse_bytes, 80, "with its unit"),
        (units.parse_bytes, "-1GB", "with its unit"),
        (units.parse_bytes, "80GB/s", "with its unit"),
        (units.parse_rate, 400, "with its unit"),
        (units.parse_rate, "400G", "with its unit"),
        (units.parse_rate, "50gb/s", "bits or bytes"),
        (units.parse_rate, "400GBPS", "bits or bytes"),
        (units.parse_rate, "3,350GB/s", "thousands or decimals"),
        (units.parse_flops, 989, "with its unit"),
        (units.parse_power, 700, "with its unit"),
    ],
)
def test_bad_quantities(parse, value, message):
    with pytest.raises(InputError, match=message):
        parse(value, "x")


@pytest.mark.parametrize(("value", "message"), [(-1, "at least 0, not -1"), ("1.5", "at most 1, not '1.5'")])
def test_number_out_of_range(value, message):
    with pytest.raises(InputError, match=message):
        units.parse_number(value, "goodput", least=0, most=1)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"0189.,_ '-+ekGiB\n", "/s", "ps", "W", "FLOPS", "e999"]), max_size=8).map("".join))
def test_any_text_is_a_finite_number_or_one_line_of_error(text):
    for parse in (count, units.parse_number, units.parse_bytes, units.parse_rate, units.parse_flops, units.parse_power):
        try:
            sound = abs(parse(text, "x")) < float("inf")
        except InputError as error:
            sound = "\n" not in str(error)
        assert sound


@pytest.mark.parametrize(
    ("show", "value", "expected"),
    [
        (units.format_bytes, 79.2 * GIB, "79.2 GiB"),
        (units.format_bytes, 2000 * GIB, "2,000.0 GiB"),
        (units.format_bytes, 12 * 2**20, "12.0 MiB"),
        (units.format_bytes, 0, "0.0 GiB"),
        (units.format_count, 70_553_706_496, "70.6B"),
        (units.format_count, 999_999_999, "1B"),
        (units.format_count, 15e12, "15T"),
        (units.format_count, 512, "512"),
        (units.format_rate, 450e9, "450 GB/s"),
        (units.format_duration, 0.85, "850 ms"),
        (units.format_duration, 0.9999, "1 s"),
        (units.format_duration, 12.34, "12.3 s"),
        (units.format_duration, 600, "10 min"),
        (units.format_duration, 16_200, "4.5 h"),
        (units.format_duration, 54.2 * 86_400, "54.2 days"),
        (units.format_duration, 0, "0 s"),
    ],
)
def test_display(show, value, expected):
    assert show(value) == expected


@pytest.mark.parametrize(
    "call",
    [
        lambda size: lm.plan_training("llama-3.1-8b", "8xH100", seq_len=size, global_batch=8),
        lambda size: lm.pack([3], size),
        lambda size: lm.PackedCollator(seq_len=size),
        lambda size: lm.plan_placement("llama-3.1-8b:Q8_0", {"ram": "1TB"}, context=size),
        lambda size: lm.sweep({"planner": "batches", "grid": {"capacity": {"from": 1024, "to": size, "times": 2}}}),
    ],
)
def test_a_million_tokens_in_a_row_is_ambiguous_everywhere(call):
    with pytest.raises(InputError, match="could mean 1000000 or 1048576"):
        call("1M")
