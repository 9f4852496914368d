import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun import InputError, units


@pytest.mark.parametrize(
    ("parse", "spellings", "value"),
    [
        (
            units.parse_bytes,
            ["2 GiB", "2gib", " 2\u00a0GIB ", "2Gi", "2048 MiB", "2 gibibytes", 2**31, "2_147_483_648"],
            2**31,
        ),
        (units.parse_bytes, ["8 GB", "8gb", "8 Gb", "8e9", 8e9, "0.008 TB"], 8 * 10**9),
        (
            units.parse_bandwidth,
            ["100 GB/s", "100GBps", "100 gb/s", "100 GB / sec", "800 Gb/s", "800 Gbps", "800 gbit/s"],
            1e11,
        ),
        (
            units.parse_flops,
            ["2 TFLOP/s", "2 TFLOPS", "2 tflops/s", "2000 GFLOPs", "2 TOPS", "2 teraflops"],
            2e12,
        ),
        (units.parse_hertz, ["1100 MHz", "1100mhz", 1.1e9], 1.1e9),
        (units.parse_time_ns, ["2 us", "2µs", "2 μs", "2 USEC", "2 microseconds", "0.002 ms", 2e-6], 2000),
    ],
)
def test_spellings_of_one_quantity(parse, spellings, value):
    assert [parse(spelling) for spelling in spellings] == [value] * len(spellings)


@pytest.mark.parametrize(
    "text", ["1,5 GB/s", "100 GBPS", "100 GB", "fast", "", "-1 GB/s", "1e999", "nan", True, [1]]
)
def test_what_is_ambiguous_or_wrong_is_refused(text):
    with pytest.raises(InputError):
        units.parse_bandwidth(text)


@given(st.integers(1, 10**14))
def test_what_is_printed_reads_back_to_three_figures(amount):
    assert units.parse_bytes(units.format_bytes(amount)) == pytest.approx(amount, rel=0.006)
    assert units.parse_time_ns(units.format_time(amount)) == pytest.approx(amount, rel=0.006)
