// The kernel: a strip of outputs times a few rows, written once for every format and instruction set.
#pragma once
#include <array>
#include <utility>

#include "formats.h"
#include "routing.h"

constexpr int64_t PREFETCH_BYTES = 512 * LANES;  // enough to cover the memory's latency

// Formats with minima cost so much to unpack that more rows pay, though the tiles must then take turns.
template <class F> constexpr int MOST_ROWS = TILES > 1 && !F::HAS_MINIMUM ? PAIRED_ROWS : MAX_ROWS;

// 32 inputs of one row as signed bytes or, for weights of 16 bits, as shorts.
template <int STEPS> struct Input {
    int32_t quads[STEPS];
    float scale;
    // For each of the part's scales:
    union {
        int32_t offset[2];       // -ZERO times the sum of the bytes, where a sum can start from that for nothing
        float scaled_offset[2];  // or else that times the scale
        float negated_sum[2];    // of the inputs, for formats with minima
    };
};

template <class F> INLINE void quantize(const float * x, Input<F::STEPS> & out) {
    int32_t sums[2];
    out.scale = round_to_bytes(x, out.quads, sums) * (1.f / 127);
    if (F::SCALES == 1) sums[0] += sums[1];
    for (int which = 0; which < F::SCALES; which++)
        if (F::HAS_MINIMUM) out.negated_sum[which] = -out.scale * float(sums[which]);
        else if (SEEDED_SUMS) out.offset[which] = -F::ZERO * sums[which];
        else out.scaled_offset[which] = out.scale * float(-F::ZERO * sums[which]);
}

#ifdef SHORT_PRODUCTS
template <> INLINE void quantize<F16>(const float * x, Input<16> & out) { out.scale = round_to_shorts(x, out.quads); }
#endif

// Weights that will be needed later. A kernel fetches `step` bytes of them for each part that it computes.
struct Ahead {
    const uint8_t * next;
    int step;
};

// AVX2 has 16 registers. clang fills them with weights that it could read again, and then moves each sum through the stack
// several times in a part. Past a fence it reads memory anew, so the sums can stay there. GCC needs none, and loses by them.
#if defined(__clang__) && defined(__x86_64__)
template <int R> constexpr bool IS_FENCED = TILES > 1 && R <= PAIRED_ROWS;
#else
template <int R> constexpr bool IS_FENCED = false;
#endif
INLINE void fence() { asm volatile("" : : : "memory"); }
INLINE void keep_in_memory(void * object) { asm volatile("" : : "r"(object) : "memory"); }

// One part of T tiles, times R rows. Each row's arithmetic is the same for every T and R.
template <class F, int T, int R>
INLINE void add_part(const uint8_t * tiles, int part, const Input<F::STEPS> * x, Floats (*sum)[R]) {
    constexpr int QUADS = F::STEPS / F::SCALES, TILE_BYTES = LANES * F::BYTES;
    constexpr int IN_TWOS = Dot<F::BITS>::TWO_ROWS ? R / 2 * 2 : 0;  // rows
#pragma GCC unroll 2
    for (int which = 0; which < F::SCALES; which++) {
        Dot<F::BITS> dot[T][R];
#pragma GCC unroll 16
        for (int n = 0; n < T * R; n++) dot[n % T][n / T].start(F::ZERO ? x[n / T].offset[which] : 0);
        Words weights[2][T];  // of an even step and an odd one
#pragma GCC unroll 16
        for (int i = 0; i < QUADS; i++) {
            if constexpr (IS_FENCED<R>) fence();
            const int first = which * QUADS;
#pragma GCC unroll 2
            for (int t = 0; t < T; t++) weights[i % 2][t] = F::quad(tiles + t * TILE_BYTES, part, first + i);
#pragma GCC unroll 16
            for (int n = T * IN_TWOS; n < T * R; n++) dot[n % T][n / T].add(weights[i % 2][n % T], x[n / T].quads + first, i);
            if constexpr (IN_TWOS > 0)
#pragma GCC unroll 16
                for (int n = 0; n < i % 2 * T * IN_TWOS / 2; n++) {
                    const int t = n % T, r = n / T * 2, at = first + i - 1;
                    dot[t][r].add_with(dot[t][r + 1], weights[0][t], weights[1][t], x[r].quads + at, x[r + 1].quads + at, i == QUADS - 1);
                }
        }
        if constexpr (IS_FENCED<R>) fence();
        if constexpr (F::SCALE_BRANCHES)  // clang would put the products off until after the branch
#pragma GCC unroll 16
            for (int n = 0; n < T * R; n++) settle(dot[n % T][n / T].total());
        Floats scales[T];
#pragma GCC unroll 2
        for (int t = 0; t < T; t++) scales[t] = F::scale(tiles + t * TILE_BYTES, part, which);
#pragma GCC unroll 16
        for (int n = 0; n < T * R; n++) {
            const int t = n % T, r = n / T;
            const Floats total = floats(dot[t][r].total());
            if constexpr (F::ZERO && !SEEDED_SUMS)
                sum[t][r] = multiply_add(multiply_add(total, splat(x[r].scale), splat(x[r].scaled_offset[which])), scales[t], sum[t][r]);
            else sum[t][r] = multiply_add(total, scales[t] * x[r].scale, sum[t][r]);
        }
        if constexpr (F::HAS_MINIMUM)
#pragma GCC unroll 2
            for (int t = 0; t < T; t++) {
                const Floats minimum = F::minimum(tiles + t * TILE_BYTES, part, which);
#pragma GCC unroll 16
                for (int r = 0; r < R; r++) sum[t][r] = multiply_add(minimum, splat(x[r].negated_sum[which]), sum[t][r]);
            }
    }
}

// x holds the R rows' inputs part by part, and row r's outputs go to y[r] + at.
template <class F, int R>
void strip(const uint8_t * tiles, int64_t blocks, const Input<F::STEPS> * x, float * const * y, int64_t at, Ahead & later) {
    constexpr int LINES = F::IS_STORED ? (STRIP * F::BYTES / F::PARTS + 63) / 64 : 2;  // to fetch for each part
    constexpr int TOGETHER = R <= PAIRED_ROWS ? TILES : 1, RUN = R <= PAIRED_ROWS ? F::RUN : 1;
    // A fetch to L1 holds one of the core's few miss buffers, which stalls the arithmetic of several rows.
    constexpr int LOCALITY = R > 1 ? 2 : 3;
    const uint8_t * ahead = later.next;
    const int step = later.step;
    Floats sum[TILES][R] = {};
    if constexpr (IS_FENCED<R> && R > 2) keep_in_memory(sum);  // two rows' still fit the registers
    for (int64_t b = 0; b < blocks; b++, tiles += STRIP * F::BYTES)
#pragma GCC unroll 1
        for (unsigned run = 0; run < F::PARTS / RUN; run++)
#pragma GCC unroll 2
            for (unsigned within = 0; within < RUN; within++, x += R, ahead += step) {
#pragma GCC unroll 16
                for (int line = 0; line < LINES; line++) __builtin_prefetch(ahead + 64 * line, 0, LOCALITY);
#pragma GCC unroll 1
                for (int t = 0; t < TILES; t += TOGETHER) {
                    const auto * again = x;
                    if (TOGETHER < TILES) asm volatile("" : "+r"(again));  // or GCC keeps all the broadcasts, on the stack
                    add_part<F, TOGETHER, R>(tiles + t * LANES * F::BYTES, RUN * run + within, again, sum + t);
                }
            }
#pragma GCC unroll 16
    for (int n = 0; n < TILES * R; n++) store(y[n / TILES] + at + n % TILES * LANES, sum[n % TILES][n / TILES]);
    later.next = ahead;
}

template <class F, int... R> constexpr auto strips_by_rows(std::integer_sequence<int, R...>) {
    return std::array{&strip<F, R + 1>...};
}

constexpr int64_t PANEL_BYTES = 131072;  // weights that stay in the L2 cache while all rows pass over them

// Each group of up to ROWS rows times a panel's strips, which lie at `tiles` in the format F. The groups take turns to fetch
// the stored weights from `ahead` on, so that memory is busy while they compute.
template <class F, int ROWS> void multiply_groups(const Panel<Input<F::STEPS>> & panel, const uint8_t * tiles, const uint8_t * ahead) {
    static constexpr auto kernels = strips_by_rows<F>(std::make_integer_sequence<int, ROWS>());
    const Expert & expert = panel.expert;
    const int64_t blocks = panel.parts / F::PARTS;
    Ahead later{ahead, int((panel.strip_bytes / panel.parts + expert.groups - 1) / expert.groups)};
    for (int64_t g = 0; g < expert.groups; g++) {
        const int64_t first = expert.start(g), rows = expert.start(g + 1) - first;
        for (int64_t s = 0; s < panel.strips; s++)
            kernels[rows - 1](tiles + s * blocks * STRIP * F::BYTES, blocks, panel.inputs + first * panel.parts,
                              panel.outputs + first, (panel.first_strip + s) * STRIP, later);
    }
}

template <class F> struct IntegerProduct {
    using Input = ::Input<F::STEPS>;
    static constexpr int TOGETHER = 1;

    static int most_rows(int64_t) { return MOST_ROWS<F>; }
    static int64_t panel_bytes(int64_t groups) { return groups == 1 ? INT64_MAX : groups == 2 ? 0 : PANEL_BYTES; }
    static INLINE void prepare(const float * x, Input & out) { quantize<F>(x, out); }

    void run(const Panel<Input> & panel) const {
        const uint8_t * tiles = panel.weights(panel.first_strip);
        multiply_groups<F, MOST_ROWS<F>>(panel, tiles, panel.expert.groups > 1 ? panel.following : tiles + PREFETCH_BYTES);
    }
};
