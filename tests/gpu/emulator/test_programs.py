"""Small CUDA programs, as NVRTC compiles them for old and new cards, against NumPy."""

import numpy as np
import pytest

LANE = np.arange(32)


@pytest.fixture(scope="module", params=[(80, False), (120, True)], ids=["sm_80", "sm_120 reversed"])
def bench(request, make_bench):
    arch, reverse = request.param
    return make_bench(arch=arch, reverse=reverse)


def test_the_maths_library(bench, rng):
    """Most of these are long runs of bit tricks and directed rounding, so they cover many instructions."""
    models = {
        "expf(x / 8)": lambda x: np.exp(x / 8),
        "exp2f(-x)": lambda x: np.exp2(-x),
        "logf(x)": np.log,
        "log1pf(x)": np.log1p,
        "rsqrtf(x)": lambda x: x**-0.5,
        "3 / x": lambda x: 3 / x,
        "tanhf(x)": np.tanh,
        "powf(x, 2.5f)": lambda x: x**2.5,
        "fmodf(x, 0.75f)": lambda x: np.fmod(x, 0.75),
        "sinf(x * 65536)": lambda x: np.sin(x * 65536),
    }
    body = "".join(f"out[{row} * 256 + t] = {call};" for row, call in enumerate(models))
    x, out = np.exp(rng.uniform(-10, 4.5, 256)).astype(np.float32), np.zeros((len(models), 256), np.float32)
    bench.run(bench.cuda("const float* in, float* out", f"float x = in[t]; {body}"), x, out, threads=256)
    np.testing.assert_allclose(out, [model(x.astype(np.float64)) for model in models.values()], rtol=1e-6)


def test_lanes_that_diverge_in_loops_and_a_switch(bench):
    body = """
        int steps = 0;
        for (u64 n = t + 1; n != 1; ++steps) n = n % 2 ? 3 * n + 1 : n / 2;
        switch (steps % 8) {
          case 0: out[t] = steps; break;
          case 1: out[t] += 2;
          case 2: out[t] *= steps; break;
          case 3: return;
          case 4: out[t] = t / steps; break;
          case 5: out[t] <<= 3; break;
          case 6: out[t] = t % steps; break;
          default: out[t] = -steps;
        }"""

    def model(t):
        n, steps = t + 1, 0
        while n != 1:
            n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
        return [steps, 7 * steps, 5 * steps, 5, t // (steps or 1), 40, t % (steps or 1), -steps][steps % 8]

    out = np.full(100, 5, np.int32)
    bench.run(bench.cuda("int* out", body), out, threads=100)
    assert out.tolist() == [model(t) for t in range(100)]


def test_generic_pointers_into_every_space(bench):
    body = """
        __shared__ int staged[32];
        int own[8];
        for (int i = 0; i < 8; ++i) own[i] = 100 * i + t;
        staged[t] = -t;
        int* volatile pointer = t % 3 == 0 ? &own[out[t] % 8] : t % 3 == 1 ? &staged[t] : &out[t];
        *pointer += table[t % 4];
        out[t] = *pointer;"""
    out = 3 * LANE.astype(np.int32)
    wanted = np.choose(LANE % 3, [100 * (out % 8) + LANE, -LANE, out]) + np.array([5, -6, 7, 0])[LANE % 4]
    bench.run(bench.cuda("int* out", body, before="__constant__ int table[4] = {5, -6, 7};"), out)
    np.testing.assert_array_equal(out, wanted)


def test_narrow_and_vector_loads_extend_by_type(bench, rng):
    body = """
        const char4 bytes = reinterpret_cast<const char4*>(in)[t];
        const u64 sum = (long long)in[t] + reinterpret_cast<const short*>(in)[t] + bytes.y + u8(bytes.w);
        out[t] = {sum + reinterpret_cast<const int*>(in)[t], reinterpret_cast<const u32*>(in)[31 - t]};
        low[t] = sum;"""
    data, out, low = (
        rng.integers(-128, 128, 128, np.int8),
        np.zeros((32, 2), np.int64),
        np.zeros(32, np.int16),
    )
    bench.run(bench.cuda("const signed char* in, ulonglong2* out, short* low", body), data, out, low)
    total = data[:32].astype(np.int64) + data.view(np.int16)[:32] + data[1::4] + data.view(np.uint8)[3::4]
    np.testing.assert_array_equal(out.T, [total + data.view(np.int32), data.view(np.uint32)[::-1]])
    np.testing.assert_array_equal(low, total.astype(np.int16))


def test_shuffles_and_votes(bench):
    models = {
        "__shfl_sync(~0u, t, 37)": 0 * LANE + 5,
        "__shfl_sync(~0u, t, t + 1, 8)": LANE // 8 * 8 + (LANE + 1) % 8,
        "__shfl_up_sync(~0u, t, 3)": np.where(LANE >= 3, LANE - 3, LANE),
        "__shfl_up_sync(~0u, t, 3, 16)": np.where(LANE % 16 >= 3, LANE - 3, LANE),
        "__shfl_down_sync(~0u, t, 2, 8)": np.where(LANE % 8 < 6, LANE + 2, LANE),
        "__shfl_xor_sync(~0u, t, 5)": LANE ^ 5,
        "__ballot_sync(~0u, t % 4 == 0)": 0 * LANE + 0x11111111,
        "__any_sync(half_mask, t == 3)": LANE < 16,
        "__all_sync(half_mask, t != 3)": LANE >= 16,
        "__reduce_add_sync(half_mask, t)": np.repeat([120, 376], 16),
        "__reduce_max_sync(~0u, 9 - t)": 0 * LANE + 9,
        "t < 8 ? __shfl_xor_sync(0xff, t, 8) : 0": np.where(LANE < 8, -1, 0),  # from an absent lane: poison
    }
    body = "".join(f"out[{row} * 32 + t] = {call};" for row, call in enumerate(models))
    out = np.zeros((len(models), 32), np.int32)
    bench.run(bench.cuda("int* out", f"const u32 half_mask = 0xffffu << (t & 16); {body}"), out)
    np.testing.assert_array_equal(out, list(models.values()))


def test_barriers_do_not_wait_for_threads_that_returned(bench):
    body = """
        __shared__ int values[70];
        if (t >= 70) return;
        values[t] = t;
        int count = __syncthreads_count(t % 3 == 0);
        int any = __syncthreads_or(t == 69), all = __syncthreads_and(t > 0);
        out[t] = values[69 - t] + 100 * count + 10000 * !!any + all;"""
    out = np.zeros(70, np.int32)
    bench.run(bench.cuda("int* out", body), out, threads=128)
    np.testing.assert_array_equal(out, np.arange(70)[::-1] + 2400 + 10000)


def test_atomics_from_many_warps_and_blocks(bench, rng):
    body = """
        __shared__ u32 bins[8];
        if (t < 8) bins[t] = 0;
        __syncthreads();
        const u32 value = in[blockIdx.x * 96 + t];
        atomicAdd(&bins[value % 8], 1);
        atomicMax(&out[8], value);
        atomicOr(&out[9], 1u << value % 5);
        atomicInc(&out[10], 99);
        atomicAdd(&out[11], atomicExch(&out[12], value));
        atomicAdd(total, value);
        __threadfence();
        __syncthreads();
        if (t < 8) atomicAdd(&out[t], bins[t]);"""
    values, out, total = (
        rng.integers(0, 2**32, 288, np.uint32),
        np.zeros(13, np.uint32),
        np.zeros(1, np.uint64),
    )
    function = bench.cuda("const u32* in, u32* out, u64* total", body)
    bench.run(function, values, out, total, grid=(3, 1, 1), threads=96)
    assert out[:11].tolist() == [*np.bincount(values % 8), values.max(), 31, 88]
    assert out[11:].sum(dtype=np.uint32) == values.sum(dtype=np.uint32)
    assert total[0] == values.sum(dtype=np.uint64)


@pytest.mark.parametrize("transposes", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix(bench, count, transposes):
    registers = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"=r"(out[{i} * 32 + t])' for i in range(count))
    body = f"""
        __shared__ uint4 rows[32];
        rows[t] = in[t];
        __syncwarp();
        asm volatile("ldmatrix.sync.aligned.m8n8.x{count}{".trans" * transposes}.shared.b16 "
                     "{{{registers}}}, [%{count}];"
                     : {outputs} : "r"(t < 8 * {count} ? shared_address(&rows[31 - t]) : 1) : "memory");"""
    rows, out = np.arange(256, dtype=np.uint16).reshape(32, 8), np.zeros((count, 8, 8), np.uint16)
    bench.run(bench.cuda("const uint4* in, u32* out", body), rows, out)
    matrices = rows[::-1].reshape(4, 8, 8)[:count]
    np.testing.assert_array_equal(out, matrices.transpose(0, 2, 1) if transposes else matrices)


def test_cp_async_fills_past_its_source_size_with_zeros(bench):
    body = """
        extern __shared__ uint4 tile[];
        asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;"
                     :: "r"(shared_address(&tile[t])), "l"(t % 17 ? &data[t] : nullptr), "r"(t % 17)
                     : "memory");
        commit_copies();
        commit_copies();
        wait_copies<1>();
        data[t] = tile[t];"""
    data = np.ones((32, 16), np.uint8)
    bench.run(bench.cuda("uint4* data", body), data, shared_bytes=512)
    np.testing.assert_array_equal(data, np.arange(16) < LANE[:, None] % 17)


def test_every_block_starts_with_poison_in_shared_memory(bench):
    body = """
        __shared__ volatile int values[32];
        out[((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * 32 + t] = values[t];
        values[t] = 1;"""
    out = np.zeros(24 * 32, np.int32)
    bench.run(bench.cuda("int* out", body), out, grid=(2, 3, 4))
    assert (out == -1).all()


def test_forms_that_only_inline_assembly_uses(bench):
    """Scopes that reuse names, a jump table, a guarded collective, a negated predicate and a sink."""
    ptx = """.entry probe(.param .u64 out) {
        .reg .b32 %t, %v, %case; .reg .b64 %a, %wide; .reg .pred %p;
        mov.u32 %t, %laneid;
        { .reg .b32 x; add.u32 x, %t, 100; mov.b64 %wide, {x, %t}; bra done; done: }
        { .reg .b64 x; mov.b64 x, %wide; bra done; trap; done: mov.b64 {%v, _}, x; }
        setp.ge.u32 %p, %t, 8;
        @!%p shfl.sync.idx.b32 %v, %v, 3, 31, 255;
        vote.sync.ballot.b32 %case, !%p, -1;
        add.u32 %v, %v, %case;
        rem.u32 %case, %t, 3;
        table: .branchtargets zero, one, two;
        brx.idx %case, table;
        zero: add.u32 %v, %v, 1000;
        one: add.u32 %v, %v, 1000;
        two: ld.param.u64 %a, [out];
        mad.wide.u32 %a, %t, 4, %a;
        st.global.u32 [%a], %v;
    }"""
    out = np.zeros(32, np.int32)
    bench.run(bench.ptx(ptx), out)
    np.testing.assert_array_equal(out, 100 + np.where(LANE < 8, 3, LANE) + 255 + 1000 * (2 - LANE % 3))


@pytest.mark.parametrize("reverse", [False, True])
def test_reverse_flips_the_warps_and_scatters_the_blocks(make_bench, reverse):
    bench = make_bench(reverse=reverse)
    out = np.zeros(7, np.int32)
    body = "if (t % 32 == 0) out[1 + atomicAdd(out, 1)] = blockIdx.x * 2 + t / 32;"
    bench.run(bench.cuda("int* out", body), out, grid=(3, 1, 1), threads=64)
    assert out[1:].tolist() == ([5, 4, 1, 0, 3, 2] if reverse else [0, 1, 2, 3, 4, 5])
