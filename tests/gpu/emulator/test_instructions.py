"""Single instructions against Python's integers and NumPy's floats, on edge cases and random values."""

import itertools
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

BF16 = ml_dtypes.bfloat16
COUNT = 1024
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the references overflow on purpose


def execute(bench, opcode, result_type, *sources):
    """Applies `opcode d, s0, s1, ...` elementwise. A bool is a predicate."""
    arrays = [*sources, np.zeros(len(sources[0]), result_type)]
    body = ["mov.u32 %i, %ctaid.x; mov.u32 %t, %tid.x; mad.lo.u32 %i, %i, 32, %t;"]
    for n, array in enumerate(arrays):
        bits = 8 * array.itemsize
        body += [f".reg .b{max(bits, 16)} %v{n}; .reg .pred %p{n}; .reg .b64 %a{n};"]
        body += [f"ld.param.u64 %a{n}, [p{n}]; mad.wide.u32 %a{n}, %i, {array.itemsize}, %a{n};"]
        body += [
            f"ld.global.b{bits} %v{n}, [%a{n}];",
            f"setp.ne.b16 %p{n}, %v{n}, 0;" * (array.dtype == bool),
        ]
    *inputs, output = [f"%p{n}" if array.dtype == bool else f"%v{n}" for n, array in enumerate(arrays)]
    body += [f"{opcode} {output}, {', '.join(inputs)};"]
    body += [f"selp.b16 %v{n}, 1, 0, %p{n};" * (result_type is bool), f"st.global.b{bits} [%a{n}], %v{n};"]
    parameters = ", ".join(f".param .u64 p{n}" for n in range(len(arrays)))
    ptx = "\n".join([f".entry probe({parameters}) {{ .reg .b32 %i, %t;", *body, "}"])
    bench.run(bench.ptx(ptx), *arrays, grid=(len(sources[0]) // 32, 1, 1))
    return arrays[-1]


def with_edges(edges, randoms):
    """Columns of operands, which begin with every combination of the edge values."""
    combinations = np.array(list(itertools.product(edges, repeat=len(randoms))), randoms.dtype).T
    randoms[:, : combinations.shape[1]] = combinations
    return list(randoms)


def integers(rng, dtype, operands):
    info = np.iinfo(dtype)
    randoms = rng.integers(info.min, info.max, (operands, COUNT), dtype, endpoint=True)
    randoms >>= rng.integers(0, info.bits, randoms.shape, dtype) * rng.integers(0, 2, randoms.shape, dtype)
    return with_edges([0, 1, 2, info.max, info.min, -1 if info.min else info.max - 1], randoms)


def floats(rng, dtype, operands):
    info = ml_dtypes.finfo(dtype)
    randoms = rng.normal(size=(operands, COUNT)) * 2.0 ** rng.integers(-12, 12, (operands, COUNT))
    edges = [0.0, -0.0, 1, -2.5, info.max, info.smallest_subnormal, -np.inf, np.nan]
    return with_edges(edges, randoms.astype(dtype))


def check_exact(bench, opcode, result_type, model, *sources):
    """`model` works on unbounded integers, and its result is wrapped to the type."""
    wanted = [model(*values) % 2**64 for values in zip(*(s.tolist() for s in sources), strict=True)]
    got = execute(bench, opcode, result_type, *sources)
    np.testing.assert_array_equal(got, np.array(wanted, np.uint64).astype(result_type), err_msg=opcode)


def assert_same_floats(got, wanted, message=""):
    """Bit for bit, except that any NaN will do."""
    got, wanted = (np.where(np.isnan(a), np.nan, a.astype(np.float64)) for a in (got, wanted))
    np.testing.assert_array_equal(got, wanted, err_msg=message)
    np.testing.assert_array_equal(np.signbit(got), np.signbit(wanted), err_msg=message)


def numpy_type(name):
    return np.dtype(f"{'i' if name[0] == 's' else 'u'}{int(name[1:]) // 8}")


@pytest.mark.parametrize("name", ["s16", "u16", "s32", "u32", "s64", "u64"])
def test_integer_arithmetic(bench, rng, name):
    dtype, bits = numpy_type(name), int(name[1:])
    a, b, c = integers(rng, dtype, 3)
    binary = {"add": operator.add, "sub": operator.sub, "mul.lo": operator.mul, "min": min, "max": max}
    for opcode, model in {**binary, "mul.hi": lambda a, b: a * b >> bits}.items():
        check_exact(bench, f"{opcode}.{name}", dtype, model, a, b)
    for test in ("eq", "ne", "lt", "le", "gt", "ge"):
        check_exact(bench, f"setp.{test}.{name}", bool, getattr(operator, test), a, b)
    check_exact(bench, f"mad.lo.{name}", dtype, lambda a, b, c: a * b + c, a, b, c)
    check_exact(bench, f"mad.hi.{name}", dtype, lambda a, b, c: (a * b >> bits) + c, a, b, c)
    check_exact(bench, f"selp.{name}", dtype, lambda a, b, p: a if p else b, a, b, c > 2)
    if bits < 64:
        check_exact(bench, f"mul.wide.{name}", numpy_type(f"{name[0]}{2 * bits}"), operator.mul, a, b)
    if name[0] == "s":
        check_exact(bench, f"abs.{name}", dtype, abs, a)
        check_exact(bench, f"neg.{name}", dtype, operator.neg, a)

    counts = rng.integers(0, 80, COUNT, np.uint32)
    check_exact(bench, f"shl.b{bits}", dtype, operator.lshift, a, counts)
    check_exact(bench, f"shr.{name}", dtype, operator.rshift, a, counts)

    execute(bench, f"div.{name}", dtype, a, b)  # any value will do for a zero divisor, but not a crash
    b[b == 0] = 7
    check_exact(bench, f"div.{name}", dtype, lambda a, b: int(Fraction(a, b)), a, b)
    check_exact(bench, f"rem.{name}", dtype, lambda a, b: a - int(Fraction(a, b)) * b, a, b)


def test_integer_conversions(bench, rng):
    for target, source in itertools.product(
        [f"{sign}{bits}" for sign in "su" for bits in (8, 16, 32, 64)], repeat=2
    ):
        check_exact(
            bench, f"cvt.{target}.{source}", numpy_type(target), int, *integers(rng, numpy_type(source), 1)
        )


@pytest.mark.parametrize("bits", [32, 64])
def test_bit_fields(bench, rng, bits):
    """The models follow the PTX manual's pseudocode, a bit at a time."""
    dtype = numpy_type(f"u{bits}")
    a, b = integers(rng, dtype, 2)
    start, length = rng.integers(0, bits + 8, (2, COUNT), np.uint32)

    def extract(a, start, length, is_signed=False):
        sign = is_signed and length and a >> min(start + length - 1, bits - 1) & 1
        return sum(
            (a >> start + i & 1 if i < length and start + i < bits else sign) << i for i in range(bits)
        )

    def insert(a, b, start, length):
        return sum((a >> i - start if start <= i < start + length else b >> i) % 2 << i for i in range(bits))

    check_exact(bench, f"bfe.u{bits}", dtype, extract, a, start, length)
    check_exact(bench, f"bfe.s{bits}", dtype, lambda *values: extract(*values, True), a, start, length)
    check_exact(bench, f"bfi.b{bits}", dtype, insert, a, b, start, length)
    check_exact(bench, f"popc.b{bits}", np.uint32, int.bit_count, a)
    check_exact(bench, f"clz.b{bits}", np.uint32, lambda a: bits - a.bit_length(), a)
    check_exact(bench, f"bfind.u{bits}", np.uint32, lambda a: a.bit_length() - 1, a)
    check_exact(bench, f"brev.b{bits}", dtype, lambda a: int(f"{a:0{bits}b}"[::-1], 2), a)


def test_byte_permutes_lookups_and_funnel_shifts(bench, rng):
    a, b, c = integers(rng, np.uint32, 3)
    small = rng.integers(0, 256, COUNT, np.uint32)

    def permute(a, b, c):
        source = (a | b << 32).to_bytes(8, "little")
        nibbles = [c >> 4 * i & 15 for i in range(4)]
        return int.from_bytes(
            [source[n] if n < 8 else 255 * (source[n - 8] > 127) for n in nibbles], "little"
        )

    def look_up(a, b, c, table):
        return sum((table >> 4 * (a >> i & 1) + 2 * (b >> i & 1) + (c >> i & 1) & 1) << i for i in range(32))

    check_exact(bench, "prmt.b32", np.uint32, permute, a, b, c)
    check_exact(bench, "lop3.b32", np.uint32, look_up, a, b, c, small)
    for opcode, model in {
        "shf.l.wrap.b32": lambda a, b, n: (a | b << 32) << n % 32 >> 32,
        "shf.r.wrap.b32": lambda a, b, n: (a | b << 32) >> n % 32,
        "shf.l.clamp.b32": lambda a, b, n: (a | b << 32) << min(n, 32) >> 32,
        "shf.r.clamp.b32": lambda a, b, n: (a | b << 32) >> min(n, 32),
    }.items():
        check_exact(bench, opcode, np.uint32, model, a, b, small // 4)


def test_float_arithmetic_and_comparisons(bench, rng):
    a, b = floats(rng, np.float32, 2)
    for opcode, wanted in {"add": a + b, "sub.rn": a - b, "mul": a * b, "div.rn": a / b}.items():
        assert_same_floats(execute(bench, f"{opcode}.f32", np.float32, a, b), wanted, opcode)
    for opcode, wanted in {"sqrt.rn": np.sqrt(a), "rcp.rn": 1 / a, "neg": -a, "abs": abs(a)}.items():
        assert_same_floats(execute(bench, f"{opcode}.f32", np.float32, a), wanted, opcode)
    np.testing.assert_array_equal(execute(bench, "min.f32", np.float32, a, b), np.fmin(a, b))
    np.testing.assert_array_equal(execute(bench, "max.f32", np.float32, a, b), np.fmax(a, b))
    assert_same_floats(execute(bench, "copysign.f32", np.float32, a, b), np.copysign(b, a))

    has_nan = np.isnan(a) | np.isnan(b)
    for test in ("eq", "ne", "lt", "le", "gt", "ge"):
        holds = getattr(operator, test)(a, b)
        np.testing.assert_array_equal(execute(bench, f"setp.{test}.f32", bool, a, b), holds & ~has_nan)
        np.testing.assert_array_equal(execute(bench, f"setp.{test}u.f32", bool, a, b), holds | has_nan)
    np.testing.assert_array_equal(execute(bench, "setp.nan.f32", bool, a, b), has_nan)


def test_ftz_flushes_inputs_and_results(bench):
    a, b = np.resize(np.float32([1e-40, -1e-20, 2]), 32), np.resize(np.float32([1e20, 1e-20, 3]), 32)
    assert_same_floats(execute(bench, "mul.ftz.f32", np.float32, a, b)[:3], np.float32([0.0, -0.0, 6]))
    assert execute(bench, "mul.f32", np.float32, a, b).all()


def round_exactly(value, dtype, mode):
    """Chooses among the neighbours of a fraction."""
    near = dtype(float(value))
    candidates = [np.nextafter(near, dtype(-np.inf)), near, np.nextafter(near, dtype(np.inf))]
    below = max(c for c in candidates if float(c) <= value)
    above = min(c for c in candidates if float(c) >= value)
    if mode == "rn":
        return min(below, above, key=lambda c: (abs(Fraction(float(c)) - value), c.tobytes()[0] & 1))
    return below if mode == "rm" or (mode == "rz" and value > 0) else above


@pytest.mark.parametrize(
    ("opcode", "dtype"),
    [(f"fma.{mode}.f32", np.float32) for mode in ("rn", "rz", "rm", "rp")]
    + [("fma.rn.f16x2", np.float16), ("fma.rn.bf16x2", BF16)],
)
def test_fma_rounds_once(bench, rng, opcode, dtype):
    a, b, c = (rng.normal(size=(3, COUNT)) * 2.0 ** rng.integers(-14, 5, (3, COUNT))).astype(dtype)
    # Products that lie halfway between two values, where only a far smaller addend decides the rounding.
    info = ml_dtypes.finfo(dtype)
    a[:64], b[:64] = (1 + float(info.eps) * np.arange(1, 128, 2)) * 1024, 1.5
    c[:64] = rng.choice([-1, 1], 64) * float(info.smallest_subnormal)
    exact = [
        Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)) for x, y, z in zip(a, b, c, strict=True)
    ]
    wanted = np.array([round_exactly(value, dtype, opcode.split(".")[1]) for value in exact], dtype)
    got = execute(bench, opcode, np.uint32, *(x.view(np.uint32) for x in (a, b, c))).view(dtype)
    np.testing.assert_array_equal(got.astype(np.float64), wanted.astype(np.float64))


def test_a_bf16_product_may_leave_the_range_of_a_float(bench):
    tiny, huge = 2.0**-133, 2.0**127
    cases = [(-(2.0**-126), tiny, 0.0, -0.0), (huge, 2.5, -1.5 * huge, huge)]
    a, b, c, wanted = np.array(cases * 32).T.astype(BF16, order="C")
    got = execute(bench, "fma.rn.bf16x2", np.uint32, *(x.view(np.uint32) for x in (a, b, c)))
    assert got.tobytes() == wanted.tobytes()


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", BF16)])
def test_half_conversions_of_every_value_and_every_tie(bench, name, dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    assert_same_floats(execute(bench, f"cvt.f32.{name}", np.float32, halves), halves)
    wide = halves.astype(np.float64)
    ties = ((wide + np.roll(wide, 1)) / 2).astype(np.float32)
    extremes = np.resize(np.float32([65519.99, 65520, 1e9, 3.4e38, 1e-30, 1e-45]), 32)
    values = np.concatenate(
        [wide, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), extremes], dtype="f4"
    )
    assert_same_floats(execute(bench, f"cvt.rn.{name}.f32", dtype, values), values.astype(dtype))
    pairs = execute(bench, f"cvt.rn.{name}x2.f32", np.uint32, values[1::2][:COUNT], values[::2][:COUNT])
    assert_same_floats(pairs.view(dtype), values[: 2 * COUNT].astype(dtype))


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", BF16)])
def test_half_arithmetic(bench, rng, name, dtype):
    a, b = floats(rng, dtype, 2)
    for opcode, wanted in {"add": a + b, "sub": a - b, "mul": a * b}.items():
        assert_same_floats(execute(bench, f"{opcode}.rn.{name}", dtype, a, b), wanted, opcode)


@pytest.mark.parametrize("name", ["s32", "u32", "s64", "u64"])
def test_conversions_between_floats_and_integers(bench, rng, name):
    dtype = numpy_type(name)
    info = np.iinfo(dtype)
    values = np.concatenate([np.arange(-8, 8, 0.25), rng.normal(size=64) * 2.0**info.bits], dtype=np.float32)
    for mode, whole in {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}.items():
        wanted = [min(max(int(value), info.min), info.max) for value in whole(values)]
        assert execute(bench, f"cvt.{mode}.{name}.f32", dtype, values).tolist() == wanted
        assert_same_floats(execute(bench, f"cvt.{mode}.f32.f32", np.float32, values), whole(values))
    (a,) = integers(rng, dtype, 1)
    for mode in ("rn", "rz", "rm", "rp") if info.bits == 32 else ("rn",):
        wanted = [round_exactly(Fraction(value), np.float32, mode) for value in a.tolist()]
        np.testing.assert_array_equal(execute(bench, f"cvt.{mode}.f32.{name}", np.float32, a), wanted)
