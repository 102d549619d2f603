"""The table of targets from made-up reports, and the flags that only a card would otherwise see."""

from nybble.tools.bench.ceilings import Ceilings
from nybble.tools.bench.command import bench
from nybble.tools.bench.decode_rows import DecodeRow
from nybble.tools.bench.kernel_rows import KernelRow
from nybble.tools.bench.load_report import summarize
from nybble.tools.bench.load_run import ReportedUsage, Timing
from nybble.tools.bench.lora import LoraSpeed
from nybble.tools.bench.report import BenchReport
from nybble.tools.bench.start import Start, StartReport
from nybble.tools.gpu_check.benchmarks import RUNS
from nybble.tools.gpu_check.targets import Measured, target_table


def report(*rows):
    return BenchReport("H100", "float16", None, 1024, Ceilings(3000, 3000, 800), {}, [], rows)


def layer(tokens, **peers):
    return KernelRow("layer", tokens, 0, 0, 100, peers=peers)


def load(seconds):
    return summarize([Timing(0, seconds, usage=ReportedUsage(200, 180))] * 1000)


def results(default, with_cublas):
    heading, *lines = target_table(default, with_cublas, 2048, judged=True).splitlines()
    start = heading.index("H100 target") + len("at least 530 TFLOPS")
    return [" ".join(line[start:].split()) for line in lines]


def test_each_line_has_its_own_figure_and_the_worst_size_counts():
    small = layer(1, dense=350, int4=100), layer(8, dense=290, int4=120), layer(16, dense=310, int4=150)
    default = Measured(
        report(DecodeRow(1, 1090, 0, 0, 2, 500, 1.5, 0.75, 0, None, {})),
        report(
            *small,
            layer(64, dense=160),
            layer(256, dense=105),
            layer(2048, dense=60),
            KernelRow("o", 1, 0, 0, 9, peers={"dense": 1}),
        ),
        load(20),
        StartReport("", [Start(30, {}), Start(4.5, {})]),
        report(
            KernelRow("attention prefill int8", 16384, 0, 10**12, 1000),
            KernelRow("attention prefill", 16384, 0, 22 * 10**11, 4000, peers={"attention": 3600}),
        ),
        report(DecodeRow(1, 32770, 0, 0, 4, 250, 3, 0.75, 0, {}, turn_ms=8.5)),
        report(DecodeRow(1, 1090, 0, 0, 1.6, 625, 1, 0.6, 0, {})),
        report(
            *(
                KernelRow("layer fp8", tokens, 3 * 10**8, 10**12, time)
                for tokens, time in ((1, 110), (8, 125), (16, 115))
            ),
            *(KernelRow("layer nvfp4", tokens, 15 * 10**7, 0, 50 + tokens / 4) for tokens in (1, 8, 16, 64)),
            KernelRow("layer mxfp4", 1, 15 * 10**7, 0, 50),
        ),
        report(*(KernelRow("delta net decode", tokens, tokens * 6 * 10**6, 0, 160) for tokens in (16, 64))),
        LoraSpeed("H100", [7000], [5880], 0.84),
    )
    assert results(default, Measured(matmuls=report(layer(2048, dense=90)), serve=load(12.5))) == [
        "500 tok/s met",
        "75.0% MISSED",
        "2.90x MISSED",
        "1.00x MISSED",
        "1.60x met",
        "0.600x MISSED 0.900x met",
        "50.0/s MISSED 80.0/s met",
        "4.50 s met",
        "1.05x met",
        "0.600x MISSED",
        "550 TFLOPS met",
        "0.900x MISSED",
        "8.50 ms MISSED",
        "625 tok/s met",
        "80.0% MISSED",
        "92.6% met",
        *["not measured"] * 3,
        "80.0% MISSED",
        "84.0% MISSED",
    ]


def test_a_line_with_a_size_missing_is_not_measured():
    partial = Measured(matmuls=report(layer(1, dense=400), layer(8), layer(16, dense=400)))
    assert {line.replace("not measured", "").strip() for line in results(partial, Measured())} == {""}


def test_every_benchmark_takes_its_flags():
    for name, *flags in (line.split() for lines in RUNS.values() for line in lines):
        context = bench.get_command(None, name).make_context(name, [*flags, "http://model"])
        assert context.params.get("arguments", ("http://model",)) == ("http://model",)
