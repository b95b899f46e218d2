// The thin vector layer. All that differs between instruction sets is in x86.h and neon.h, which each define:
//
//   TILES                    tiles of outputs to a strip
//   MAX_ROWS, PAIRED_ROWS    rows whose sums fit in registers beside the weights: for one tile, and for all of a strip's
//   MAX_QUERIES              queries whose four vectors of sums fit in registers
//   SEEDED_SUMS              whether a Dot's sum starts from a given number. Otherwise it starts from 0
//   from_halves, from_bytes  LANES half floats, or signed bytes, a lane each
//   look_up                  replaces each byte, a nibble, from a table of 16
//   equal_lanes              a bit for each lane
//   store_totals             the sums over the lanes of four vectors
//   round_to_bytes           32 floats as signed bytes, with the sum of each half; it gives their largest magnitude
//   Dot<BITS>                sums of products of weights of BITS bits and signed bytes, four to a lane and step.
//                            The weights are unsigned, but for those of 8 bits under SIGNED_BYTES.
//                            Its code is the same as for ALIKE_BITS
//
// x86.h also defines SHORT_PRODUCTS, and what F16 needs. On ARM those would be no faster than floats.
#pragma once
#if defined(__aarch64__)
#include <arm_neon.h>
#elif defined(__clang__)
#include <immintrin.h>
#else
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns about its own AVX-512 header
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include <cstdint>
#include <cstring>

#define INLINE inline __attribute__((always_inline))

#if defined(__aarch64__)
constexpr int LANES = 4;
#elif defined(__AVX512BW__)
constexpr int LANES = 16;
#else
constexpr int LANES = 8;
#endif

using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Shorts = uint16_t __attribute__((vector_size(2 * LANES)));
using Floats = float __attribute__((vector_size(4 * LANES)));

template <class T> INLINE T load(const void * from) {
    T value;
    memcpy(&value, from, sizeof value);
    return value;
}

template <class T> INLINE void store(void * to, T value) { memcpy(to, &value, sizeof value); }

INLINE Ints lane_numbers() {
    static constexpr int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load<Ints>(NUMBERS);
}
INLINE Floats floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE float to_bytes(float largest) { return largest > 1e-35f ? 127 / largest : 0; }  // a smaller one would overflow

// Has clang finish a sum at this point, where x86 has only 16 registers. It would start on later work first, and then move
// sums or their operands through the stack. It reads memory anew afterwards, so what is used again belongs in a variable.
template <class Vector> INLINE void settle([[maybe_unused]] Vector sum) {
#if defined(__clang__) && defined(__x86_64__) && !defined(__AVX512BW__)
    asm volatile("" : : "v"(sum));
#endif
}

#if defined(__aarch64__)
#include "neon.h"
#else
#include "x86.h"
#endif
