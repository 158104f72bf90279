import pytest

from profiling import scaling


@pytest.mark.slow
def test_the_benchmark_writes_a_row_for_its_job(tmp_path):
    scaling.main(["--only", "Steps", "--rounds", "1", "--output", str(tmp_path / "page.md")])
    row = (tmp_path / "page.md").read_text().splitlines()[-1]
    assert row.startswith("| Steps of")
    assert row.count("x) |") == 4
