// The thin vector layer: everything that differs between AVX-512 VNNI, AVX-VNNI and AVX2.
// One 32-bit lane belongs to one output of the matrix, so no kernel needs a horizontal sum.
#pragma once
#ifndef __clang__
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns about its own AVX-512 header
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <immintrin.h>
#endif

#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))

#if defined(__AVX512VNNI__)
constexpr int LANES = 16, MAX_ROWS = 12;  // MAX_ROWS: rows whose sums fit in registers beside the weights
#define VECTOR(name) _mm512_##name
using Native = __m512i;
using Halves = __m256i;
#else
constexpr int LANES = 8, MAX_ROWS = 8;
#define VECTOR(name) _mm256_##name
using Native = __m256i;
using Halves = __m128i;
#endif

using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Floats = float __attribute__((vector_size(4 * LANES)));

template <class T> INLINE T load(const void * from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE Ints splat(int32_t x) { return Ints(VECTOR(set1_epi32)(x)); }
INLINE Floats splat(float x) { return VECTOR(set1_ps)(x); }
INLINE Floats floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats from_halves(const void * from) { return VECTOR(cvtph_ps)(load<Halves>(from)); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return VECTOR(fmadd_ps)(a, b, c); }

// Sums of products of unsigned weights of BITS bits and signed 8-bit inputs, four to a lane and step.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool SIGNED_BYTES = false;

template <int BITS> struct Dot {
    Ints sum;
    INLINE void start(int32_t from) { sum = splat(from); }
    INLINE void add(Words weights, Ints inputs, int) {
#if defined(__AVX512VNNI__)
        sum = Ints(_mm512_dpbusd_epi32(Native(sum), Native(weights), Native(inputs)));
#else
        sum = Ints(_mm256_dpbusd_avx_epi32(Native(sum), Native(weights), Native(inputs)));
#endif
    }
    INLINE Ints total(int32_t) const { return sum; }
};
#else
// AVX2 sums pairs in 16 bits, which an unsigned 8-bit weight would saturate: those stay signed.
constexpr bool SIGNED_BYTES = true;

template <int BITS> struct Dot {
    static constexpr int DEPTH = BITS == 8 ? 1 : 128 >> BITS;  // steps that 16 bits can hold
    Native pairs;
    Ints sum;
    INLINE void start(int32_t) { sum = Ints{}; }
    INLINE void add(Words weights, Ints inputs, int step) {
        const Native w = Native(weights), x = Native(inputs);
        const Native products =
            BITS == 8 ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w)) : _mm256_maddubs_epi16(w, x);
        pairs = step % DEPTH ? _mm256_add_epi16(pairs, products) : products;
        if (step % DEPTH == DEPTH - 1) sum += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
        // Without this GCC reorders the additions, computes every product first, and spills them all.
        if (DEPTH > 1) asm("" : "+x"(pairs));
        else asm("" : "+x"(sum));
    }
    INLINE Ints total(int32_t from) const { return sum + from; }
};
#endif
