// Many rows on AMX, in bfloat16. Its integer products would have to leave the matrix registers for every 32 weights, to be
// scaled, and that takes three times as long. So the weights are scaled first, once for up to 128 rows.
#pragma once
#include "amx.h"
#include "formats.h"
#include "routing.h"

constexpr int LEAST_MATRIX_ROWS = 20;  // fewer go faster as integers

// One part of one strip, as the right side of a product.
struct Bfloats {
    Words pairs[MATRIX_ROWS];
};

// For a shuffle that gives the bytes of each lane these of its own.
template <int BYTES> constexpr Ints IN_EACH_LANE = Ints{0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3} * 0x04040404 + BYTES;

template <class F> INLINE void to_bfloats(const uint8_t * strip, uint64_t number, Bfloats & out) {
    // A code in the second byte of this float adds itself to it.
    constexpr float BASE = 32768;
    // A float is cut to its upper half. Growing it by half a step beforehand, on average, rounds it at no cost.
    constexpr float ROUNDING = 1 + 0.81f / 256;
    constexpr uint32_t ELEVEN_BITS = 0xffffe000;  // with no more, the scale times the base is exact, and a weight of 0 stays 0
    constexpr uint64_t SECOND_BYTES = 0x2222222222222222, LOWER_HALVES = 0x3333333333333333;
    const uint8_t * tile = strip + number / F::PARTS * LANES * F::BYTES;
    const int part = number % F::PARTS;
#pragma GCC unroll 2
    for (int which = 0; which < F::SCALES; which++) {
        const Floats scale = Floats(Words(F::scale(tile, part, which) * ROUNDING) & ELEVEN_BITS);
        Floats offset = scale * -(BASE + F::ZERO);
        if constexpr (F::HAS_MINIMUM) offset = multiply_add(F::minimum(tile, part, which), splat(-ROUNDING), offset);
#pragma GCC unroll 8
        for (int i = which * 8 / F::SCALES; i < (which + 1) * 8 / F::SCALES; i++) {
            const Native codes = Native(F::quad(tile, part, i)), base = Native(splat(BASE));
            const auto weight = [&](int byte) {
                const Native based = byte == 1 ? Native((Words(codes) & 0xff00) | Words(base))
                                               : _mm512_mask_shuffle_epi8(base, SECOND_BYTES, codes, Native(IN_EACH_LANE<0> + (byte << 8)));
                return Native(multiply_add(Floats(based), scale, offset));
            };
#pragma GCC unroll 2
            for (int pair = 0; pair < 2; pair++)
                out.pairs[2 * i + pair] = Words(
                    _mm512_mask_shuffle_epi8(weight(2 * pair + 1), LOWER_HALVES, weight(2 * pair), Native(IN_EACH_LANE<0x0302>)));
        }
    }
}

template <class F> class BfloatProduct {
  public:
    using Input = Words;
    static constexpr int TOGETHER = 2;

    // A group's inputs must stay in the L2 cache.
    static int most_rows(int64_t parts) { return std::clamp<int64_t>(16384 / parts / PASS_ROWS * PASS_ROWS, PASS_ROWS, MOST_ROWS); }
    static int64_t panel_bytes(int64_t) { return INT64_MAX; }
    static INLINE void prepare(const float * x, Input & out) { out = to_bfloats(load<Floats>(x), load<Floats>(x + LANES)); }

    void run(const Panel<Input> & panel) {
        const int64_t end = panel.first_strip + panel.strips;
        for (int64_t g = 0; g < panel.expert.groups; g++) {
            const int64_t first = panel.expert.start(g), rows = panel.expert.start(g + 1) - first;
            for (int64_t s = panel.first_strip; s < end; s += 2) {
                // An odd strip goes with itself.
                const int64_t second = std::min(s + 1, end - 1);
                multiply_strips(panel.weights(s), panel.weights(second), panel.parts, panel.inputs + first * panel.parts, rows);
                for (int64_t r = 0; r < rows; r++) {
                    store(panel.outputs[first + r] + s * STRIP, sums[0][r]);
                    store(panel.outputs[first + r] + second * STRIP, sums[1][r]);
                }
            }
        }
    }

  private:
    static constexpr int MOST_ROWS = 128, PASS_ROWS = 2 * MATRIX_ROWS;
    static constexpr int CHUNK = 16;  // parts of two strips, which stay in the L1 cache while all rows pass over them
    static constexpr int PART_BYTES = LANES * F::BYTES / F::PARTS;
    // The registers. Sums are by inputs and then by weights.
    enum { SUM_00, SUM_01, SUM_10, SUM_11, INPUTS_0, INPUTS_1, WEIGHTS_0, WEIGHTS_1 };

    WholeMatrices registers;
    Bfloats weights[CHUNK][2];
    Floats sums[2][MOST_ROWS];

    INLINE void clear_sums() { zero_matrix<SUM_00>(), zero_matrix<SUM_01>(), zero_matrix<SUM_10>(), zero_matrix<SUM_11>(); }
    INLINE void load_sums(int row) {
        load_matrix<SUM_00>(sums[0] + row), load_matrix<SUM_01>(sums[1] + row);
        load_matrix<SUM_10>(sums[0] + row + MATRIX_ROWS), load_matrix<SUM_11>(sums[1] + row + MATRIX_ROWS);
    }
    INLINE void store_sums(int row) {
        store_matrix<SUM_00>(sums[0] + row), store_matrix<SUM_01>(sums[1] + row);
        store_matrix<SUM_10>(sums[0] + row + MATRIX_ROWS), store_matrix<SUM_11>(sums[1] + row + MATRIX_ROWS);
    }

    // Past the last row lie other inputs, whose sums nobody reads.
    static INLINE void add_part(const Bfloats (&part)[2], const Input * x, int rows) {
        stream_matrix<INPUTS_0>(x);
        load_matrix<WEIGHTS_0>(&part[0]);
        multiply_matrices<SUM_00, INPUTS_0, WEIGHTS_0>();
        load_matrix<WEIGHTS_1>(&part[1]);
        multiply_matrices<SUM_01, INPUTS_0, WEIGHTS_1>();
        if (rows <= MATRIX_ROWS) return;
        stream_matrix<INPUTS_1>(x + MATRIX_ROWS);
        multiply_matrices<SUM_10, INPUTS_1, WEIGHTS_0>();
        multiply_matrices<SUM_11, INPUTS_1, WEIGHTS_1>();
    }

    void multiply_strips(const uint8_t * first, const uint8_t * second, int parts, const Input * x, int rows) {
        constexpr int LEAD = 2;  // parts by which scaling runs ahead, so that no product waits for a store
        const int passes = (rows + PASS_ROWS - 1) / PASS_ROWS, pace = (PART_BYTES + passes - 1) / passes;
        const auto scale = [&](int part) {
#pragma GCC unroll 1
            for (int s = 0; s < 2; s++) to_bfloats<F>(s ? second : first, part, weights[part % CHUNK][s]);
        };
        for (int begin = 0; begin < parts; begin += CHUNK) {
            const int end = std::min(begin + CHUNK, parts);
            // The next chunk is fetched meanwhile. After the last comes the first of the next two strips.
            int64_t ahead = (end < parts ? end : 2 * parts) * int64_t(PART_BYTES);
            for (int row = 0; row < rows; row += PASS_ROWS) {
                if (begin == 0) clear_sums();
                else if (passes > 1) load_sums(row);
                for (int part = row ? begin : begin - LEAD; part < end; part++) {
                    if (row == 0 && part + LEAD < end) scale(part + LEAD);
                    if (part < begin) continue;
                    for (int at = 0; at < pace; at += 64)
                        __builtin_prefetch(first + ahead + at, 0, 2), __builtin_prefetch(second + ahead + at, 0, 2);
                    ahead += pace;
                    add_part(weights[part % CHUNK], x + part * rows + row, rows - row);
                }
                if (passes > 1 || end == parts) store_sums(row);
            }
        }
    }
};
