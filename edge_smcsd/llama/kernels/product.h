// The kernel: a strip of outputs times a few rows, written once for every format and instruction set.
#pragma once
#include <array>
#include <utility>

#include "formats.h"

constexpr int PAIRED_ROWS = 5;  // whose sums for two tiles fit in registers
// Formats with minima cost so much to unpack that more rows pay, though the tiles must then take turns.
template <class F> constexpr int MOST_ROWS = TILES > 1 && !F::HAS_MINIMUM ? PAIRED_ROWS : MAX_ROWS;

// 32 inputs of one row as signed bytes.
struct Input {
    int32_t quads[8];
    float scale;
    union {
        int32_t offset[2];  // -ZERO times the sum of the bytes, for each of the part's scales
        float negated_sum;  // for formats with a minimum
    };
};

INLINE int32_t sum_of(__m256i v) {
    __m128i s = _mm_add_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
    s = _mm_add_epi32(s, _mm_shuffle_epi32(s, 0x4e));
    return _mm_cvtsi128_si32(_mm_add_epi32(s, _mm_shuffle_epi32(s, 0xb1)));
}

template <class F> INLINE void quantize(const float * x, Input & out) {
    __m256 v[4], peak = _mm256_setzero_ps();
    for (int i = 0; i < 4; i++) {
        v[i] = _mm256_loadu_ps(x + 8 * i);
        peak = _mm256_max_ps(peak, _mm256_andnot_ps(_mm256_set1_ps(-0.f), v[i]));
    }
    peak = _mm256_max_ps(peak, _mm256_permute2f128_ps(peak, peak, 1));
    peak = _mm256_max_ps(peak, _mm256_permute_ps(peak, 0x4e));
    const float largest = _mm256_cvtss_f32(_mm256_max_ps(peak, _mm256_permute_ps(peak, 0xb1)));
    const float inverse = largest > 1e-35f ? 127 / largest : 0;  // a smaller peak's inverse would overflow
    __m256i n[4];
    for (int i = 0; i < 4; i++) n[i] = _mm256_cvtps_epi32(v[i] * inverse);
    const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(n[0], n[1]), _mm256_packs_epi32(n[2], n[3]));
    const __m256i ordered = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    memcpy(out.quads, &ordered, sizeof ordered);
    out.scale = largest * (1.f / 127);
    const __m256i first = _mm256_add_epi32(n[0], n[1]), second = _mm256_add_epi32(n[2], n[3]);
    if constexpr (F::HAS_MINIMUM) out.negated_sum = -out.scale * float(sum_of(_mm256_add_epi32(first, second)));
    else if constexpr (F::SCALES == 1) out.offset[0] = -F::ZERO * sum_of(_mm256_add_epi32(first, second));
    else out.offset[0] = -F::ZERO * sum_of(first), out.offset[1] = -F::ZERO * sum_of(second);
}

// Weights that will be needed later. A kernel fetches `step` bytes of them for each part that it computes.
struct Ahead {
    const uint8_t * next;
    int step;
};

// One part of T tiles, times R rows. Each row's arithmetic is the same for every T and R.
template <class F, int T, int R> INLINE void add_part(const uint8_t * tiles, int part, const Input * x, Floats (*sum)[R]) {
    constexpr int QUADS = 8 / F::SCALES, TILE_BYTES = LANES * F::BYTES;
#pragma GCC unroll 2
    for (int which = 0; which < F::SCALES; which++) {
        Dot<F::BITS> dot[T][R];
#pragma GCC unroll 16
        for (int n = 0; n < T * R; n++) dot[n % T][n / T].start(F::ZERO ? x[n / T].offset[which] : 0);
#pragma GCC unroll 8
        for (int i = 0; i < QUADS; i++) {
            Words weights[T];
#pragma GCC unroll 2
            for (int t = 0; t < T; t++) weights[t] = F::quad(tiles + t * TILE_BYTES, part, which * QUADS + i);
#pragma GCC unroll 16
            for (int n = 0; n < T * R; n++)
                dot[n % T][n / T].add(weights[n % T], splat(x[n / T].quads[which * QUADS + i]), i);
        }
        Floats scales[T];
#pragma GCC unroll 2
        for (int t = 0; t < T; t++) scales[t] = F::scale(tiles + t * TILE_BYTES, part, which);
#pragma GCC unroll 16
        for (int n = 0; n < T * R; n++) {
            const int t = n % T, r = n / T;
            const Ints total = dot[t][r].total(F::ZERO ? x[r].offset[which] : 0);
            sum[t][r] = multiply_add(floats(total), scales[t] * x[r].scale, sum[t][r]);
        }
    }
    if constexpr (F::HAS_MINIMUM)
#pragma GCC unroll 2
        for (int t = 0; t < T; t++) {
            const Floats minimum = F::minimum(tiles + t * TILE_BYTES, part);
#pragma GCC unroll 16
            for (int r = 0; r < R; r++) sum[t][r] = multiply_add(minimum, splat(x[r].negated_sum), sum[t][r]);
        }
}

// x holds the R rows' inputs part by part, and row r's outputs go to y[r] + at.
template <class F, int R>
void strip(const uint8_t * tiles, int64_t blocks, const Input * x, float * const * y, int64_t at, Ahead & later) {
    constexpr int LINES = (STRIP * F::BYTES / F::PARTS + 63) / 64, TOGETHER = R <= PAIRED_ROWS ? TILES : 1;
    // A fetch to L1 holds one of the core's few miss buffers, which stalls the arithmetic of several rows.
    constexpr int LOCALITY = R > 1 ? 2 : 3;
    const uint8_t * ahead = later.next;
    const int step = later.step;
    Floats sum[TILES][R] = {};
    for (int64_t b = 0; b < blocks; b++, tiles += STRIP * F::BYTES)
#pragma GCC unroll 1
        for (int part = 0; part < F::PARTS; part++, x += R, ahead += step) {
#pragma GCC unroll 16
            for (int line = 0; line < LINES; line++) __builtin_prefetch(ahead + 64 * line, 0, LOCALITY);
#pragma GCC unroll 1
            for (int t = 0; t < TILES; t += TOGETHER) {
                const Input * again = x;
                if (TOGETHER < TILES) asm volatile("" : "+r"(again));  // or GCC keeps all the broadcasts, on the stack
                add_part<F, TOGETHER, R>(tiles + t * LANES * F::BYTES, part, again, sum + t);
            }
        }
#pragma GCC unroll 16
    for (int n = 0; n < TILES * R; n++) store(y[n / TILES] + at + n % TILES * LANES, sum[n % TILES][n / TILES]);
    later.next = ahead;
}

template <class F, int... R> constexpr auto strips_by_rows(std::integer_sequence<int, R...>) {
    return std::array{&strip<F, R + 1>...};
}
