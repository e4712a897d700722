"""`halfbyte bench` does the work that it claims. How long that takes is no test's business."""

import csv
import json
import subprocess
import sys

import click
import pytest

from halfbyte.backends.cpu.backend import CpuBackend
from halfbyte.cli.bench import command
from tests.formats.helpers import write_speck


@pytest.fixture
def bench(tmp_path, capsys):
    def run(flags):
        command.main(
            [str(write_speck(tmp_path / "a.gguf")), "-dev", "cpu", *flags.split()], standalone_mode=False
        )
        return capsys.readouterr().out

    return run


def test_every_token_that_is_counted_is_computed(bench, monkeypatch):
    steps, forward = [], CpuBackend.forward

    def watched(self, spans):
        steps.extend((span.start, len(span.tokens)) for span in spans)
        forward(self, spans)

    monkeypatch.setattr(CpuBackend, "forward", watched)
    results = json.loads(bench("-t 1 -p 70 -n 3 -pg 10,2 -d 200 -r 2 --no-warmup -o json"))
    fill = [(0, 200)]
    generating, both = [(200, 1), (201, 1), (202, 1)], [(200, 10), (210, 1), (211, 1)]
    assert steps == fill + [(200, 70)] * 2 + fill + generating * 2 + fill + both * 2
    for result, tokens in zip(results, (70, 3, 12), strict=True):
        assert result["samples_ts"] == pytest.approx([tokens * 1e9 / ns for ns in result["samples_ns"]])
        assert result["ttft_ms"] > 0 and (result["tpot_ms"] is None) == (result["n_gen"] == 0)


def test_lists_and_ranges_make_every_combination(bench):
    rows = csv.DictReader(bench("-t 1,2 -ub 16 -ub 32 -p 4-16*2 -n 0 -r 1 -fa 1 -o csv").splitlines())
    found = [tuple(int(row[field]) for field in ("n_threads", "n_ubatch", "n_prompt")) for row in rows]
    assert [(t, p) for t, _, p in found] == [(t, p) for t in (1, 2) for _ in "ab" for p in (4, 8, 16)]
    assert {batch for _, batch, _ in found} >= {16}


def test_the_table_names_tests_as_llama_bench_does(bench):
    table = bench("-t 1 -p 8 -n 4 -d 0,16 -r 1")
    assert [line.split("|")[6].strip() for line in table.splitlines()[2:]] == [
        "pp8",
        "tg4",
        "pp8 @ d16",
        "tg4 @ d16",
    ]


@pytest.mark.parametrize("flags", ["-p x", "-p 0 -n 0", "-p 1-9*1", "-p 9-1", "-pg 1", "-t a", "-t 1 -c 64"])
def test_flags_that_make_no_test_are_refused(flags, bench):
    with pytest.raises(click.UsageError):
        bench(flags)


def test_it_needs_none_of_the_servers_libraries(tmp_path):
    script = """
import sys
from halfbyte.cli import group
group.main(sys.argv[1:], standalone_mode=False)
print({"pydantic", "starlette", "gguf", "llguidance", "huggingface_hub", "rich"} & set(sys.modules))
"""
    arguments = ["bench", write_speck(tmp_path / "a.gguf"), "-dev", "cpu", "-t", "1", "-p", "4", "-n", "2"]
    assert (
        subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).splitlines()[-1]
        == "set()"
    )
