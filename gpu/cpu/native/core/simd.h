// Vectors of LANES 32-bit values. Only this file knows the instruction set; the kernels are written once.
//
// The build forbids contraction, so a product is fused with a sum only through fma(). A value's bits then do
// not depend on which instance of a template computed it.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(__AVX512VNNI__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

static_assert(LANES == NAMED_LANES, "CXX has -m flags for more than the instruction set that was asked for");

template <class T, int COUNT = LANES>
using Vector [[gnu::vector_size(COUNT * sizeof(T))]] = T;
using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
using Shorts = Vector<int16_t, 2 * LANES>;

enum class Half : uint16_t {};
enum class Bfloat : uint16_t {};

template <class T>
INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

template <class T>
INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE T max(T a, T b) {
  return a > b ? a : b;
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Each instruction set supplies:
//   widen(p)            LANES unsigned integers of 8 or 16 bits, extended to 32
//   widen_eight(p)      the same of 16 bits, but lanes past the eighth repeat those before them
//   floats(p)           LANES halves
//   pairwise(a, b, f)   f(a0, a1), f(a2, a3), ..., f(b0, b1), ...
//   dot(sums, w, x)     adds, in each lane, four products of an unsigned byte of w and a signed byte of x
//   dot_bytes(s, w, x)  the same into Ints, where w's bytes are signed weights plus BYTE_BIAS. No x is -128.
//   total(sums)         what the dots have added up to
// Without VNNI a Dot has 16-bit halves. These hold eight dots of 4-bit weights: 8 * 2 * 15 * 128 < 2^15.
#if defined(__AVX512VNNI__)

using Dot = Ints;
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Words widen(const uint8_t* p) { return (Words)_mm512_cvtepu8_epi32(load<__m128i>(p)); }
INLINE Words widen(const uint16_t* p) { return (Words)_mm512_cvtepu16_epi32(load<__m256i>(p)); }
INLINE Words widen_eight(const uint16_t* p) {
  return (Words)_mm512_cvtepu16_epi32(_mm256_broadcastsi128_si256(load<__m128i>(p)));
}
INLINE Floats floats(const Half* p) { return _mm512_cvtph_ps(load<__m256i>(p)); }
template <class F>
INLINE Floats pairwise(Floats a, Floats b, F f) {
  const Ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
  return f(_mm512_permutex2var_ps(a, (__m512i)even, b), _mm512_permutex2var_ps(a, (__m512i)(even + 1), b));
}
INLINE Dot dot(Dot sums, Words w, Words x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(w), "v"(x));  // GCC copies the sums around the intrinsic
  return sums;
}
INLINE Ints total(Dot sums) { return sums; }
constexpr int BYTE_BIAS = 128;
INLINE Ints dot_bytes(Ints sums, Words w, Words x) { return dot(sums, w, x); }

#elif defined(__AVX2__)

using Dot = Shorts;
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Words widen(const uint8_t* p) { return (Words)_mm256_cvtepu8_epi32(_mm_loadu_si64(p)); }
INLINE Words widen(const uint16_t* p) { return (Words)_mm256_cvtepu16_epi32(load<__m128i>(p)); }
INLINE Words widen_eight(const uint16_t* p) { return widen(p); }
INLINE Floats floats(const Half* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }
template <class F>
INLINE Floats pairwise(Floats a, Floats b, F f) {
  Floats pairs = f(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xDD));
  return (Floats)_mm256_permute4x64_pd((__m256d)pairs, 0xD8);
}
INLINE Dot dot(Dot sums, Words w, Words x) {
  sums += (Shorts)_mm256_maddubs_epi16((__m256i)w, (__m256i)x);
  asm("" : "+x"(sums));  // or GCC regroups the additions, and spills the products
  return sums;
}
INLINE Ints total(Dot sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }
constexpr int BYTE_BIAS = 0;
INLINE Ints dot_bytes(Ints sums, Words w, Words x) {  // w's signs move to x, so that two products fit 16 bits
  const __m256i sizes = _mm256_abs_epi8((__m256i)w), turned = _mm256_sign_epi8((__m256i)x, (__m256i)w);
  sums += total((Dot)_mm256_maddubs_epi16(sizes, turned));
  asm("" : "+x"(sums));
  return sums;
}

#else

using Dot = Shorts;
INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Words widen(const uint8_t* p) { return __builtin_convertvector(load<Vector<uint8_t> >(p), Words); }
INLINE Words widen(const uint16_t* p) { return __builtin_convertvector(load<Vector<uint16_t> >(p), Words); }
INLINE Words widen_eight(const uint16_t* p) { return widen(p); }
INLINE Floats floats(const Half* p) {
  Words half = widen((const uint16_t*)p);
  Ints size = (Ints)(half & 0x7FFF);
  Ints normal = (size << 13) + (112 << 23) + ((size >= 0x7C00) & (112 << 23));
  Ints magnitude = size < 0x400 ? (Ints)(to_floats(size) * 0x1p-24f) : normal;
  return (Floats)((Words)magnitude | (half & 0x8000) << 16);
}
template <class F>
INLINE Floats pairwise(Floats a, Floats b, F f) {
  return f(Floats{a[0], a[2], b[0], b[2]}, Floats{a[1], a[3], b[1], b[3]});
}
INLINE Dot dot(Dot sums, Words w, Words x) {
  Shorts even = (Shorts)(x << 8 & 0xFF00FF00) >> 8, odd = (Shorts)x >> 8;
  return sums + ((Shorts)w & 0xFF) * even + ((Shorts)w >> 8) * odd;
}
INLINE Ints total(Dot sums) { return ((Ints)((Words)sums << 16) >> 16) + ((Ints)sums >> 16); }
constexpr int BYTE_BIAS = 0;
INLINE Ints dot_bytes(Ints sums, Words w, Words x) {
  const Shorts even_w = (Shorts)(w << 8 & 0xFF00FF00) >> 8, even_x = (Shorts)(x << 8 & 0xFF00FF00) >> 8;
  return sums + total(even_w * even_x + ((Shorts)w >> 8) * ((Shorts)x >> 8));
}

#endif

INLINE Floats floats(const float* p) { return load<Floats>(p); }
INLINE Floats floats(const Bfloat* p) { return (Floats)(widen((const uint16_t*)p) << 16); }

INLINE void put(float* to, Floats x) { store(to, x); }

// To the nearest half, ties to even. What is too large becomes NaN: a key of infinity could give a score of
// minus infinity, and softmax would then drop it unseen.
INLINE void put(Half* to, Floats x) {
  Ints size = (Ints)x & 0x7FFFFFFF;
  Ints normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  Ints subnormal = (Ints)((Floats)size + 0.5f) - 0x3F000000;
  Ints half = size < (113 << 23) ? subnormal : normal < 0x7C00 ? normal : Ints{} + 0x7E00;
  store(to, __builtin_convertvector(half | ((Ints)x >> 16 & 0x8000), Vector<uint16_t>));
}

INLINE Ints lane_numbers() {
  static constexpr int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(NUMBERS);
}

constexpr auto plus = [](Floats a, Floats b) { return a + b; };
constexpr auto minus = [](Floats a, Floats b) { return a - b; };

// COUNT vectors as one, in which each has been added up into LANES / COUNT lanes.
template <int COUNT>
INLINE Floats fold(const Floats* x) {
  if constexpr (COUNT == 1) return *x;
  else return pairwise(fold<COUNT / 2>(x), fold<COUNT / 2>(x + COUNT / 2), plus);
}

template <class F>
INLINE float reduce(Floats x, F f) {
  UNROLL for (int lanes = LANES; lanes > 1; lanes /= 2) x = pairwise(x, x, f);
  return x[0];
}

INLINE float sum_of(Floats x) { return reduce(x, plus); }
INLINE float max_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

// Adding this to a number under 2^22 rounds it to an integer, which the low bits of the sum then hold.
constexpr float ROUNDER = 0x1.8p23f;

// e^x = 2^n e^r, with Taylor's series for |r| <= ln(2) / 2. It is 0 below -87 and infinite above 88, and NaN
// stays NaN.
INLINE Floats exp(Floats x) {
  Floats clamped = min(splat(88), max(splat(-87), x));
  Floats rounded = fma(clamped, splat(1.44269504f), splat(ROUNDER)), n = rounded - ROUNDER;
  Floats r = fma(n, splat(-3.19461833e-5f), fma(n, splat(-0x1.62ep-1f), clamped));
  Floats series = splat(1.f / 720);
  static constexpr float TERMS[] = {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
  UNROLL for (float term : TERMS) series = fma(series, r, splat(term));
  Floats power = series * (Floats)(((Words)rounded + 127) << 23);
  return x < -87 ? Floats{} : x > 88 ? splat(__builtin_inff()) : power;
}
