// Bare loops that show what a core can do at best. Each gives a checksum, or the compiler would drop it.
#pragma once
#include "vector.h"
#ifdef __AMX_BF16__
#include "amx.h"
#endif

// `size` is a multiple of 4096. Several streams keep more requests to memory under way than one does.
inline int32_t read_memory(const uint8_t * from, int64_t size) {
    constexpr int STREAMS = 4, AHEAD = 2048;
    Ints sum{};
    for (int64_t at = 0; at < size / STREAMS; at += 64)
#pragma GCC unroll 4
        for (int stream = 0; stream < STREAMS; stream++) {
            const uint8_t * line = from + stream * (size / STREAMS) + at;
            __builtin_prefetch(line + AHEAD, 0, 2);
            sum ^= load<Ints>(line);
        }
    return sum[0];
}

// At least so many multiply-adds, as a few rows get them.
template <class D = Dot<4>> int32_t multiply_integers(int64_t count) {
    constexpr int STEPS = 8;
    const int32_t inputs[MAX_ROWS][STEPS] = {};
    Words weights{};
    D dot[MAX_ROWS];
#pragma GCC unroll 16
    for (int r = 0; r < MAX_ROWS; r++) dot[r].start(r);
    for (auto * x = inputs; count > 0; count -= 4 * LANES * STEPS * MAX_ROWS) {
        asm volatile("" : "+r"(x) : : "memory");  // they might have changed
        weights += 1;
#pragma GCC unroll 8
        for (int i = 0; i < STEPS; i++)
#pragma GCC unroll 16
            for (int r = 0; r < MAX_ROWS; r++)
                if constexpr (!D::TWO_ROWS) dot[r].add(weights, x[r], i);
                else if (i % 2 && r % 2) dot[r - 1].add_with(dot[r], weights, weights, x[r - 1] + i - 1, x[r] + i - 1, false);
    }
    Ints sum{};
#pragma GCC unroll 16
    for (int r = 0; r < MAX_ROWS; r++) sum ^= dot[r].total();
    return sum[0];
}

// The same, by the quickest way that the kernels have.
inline int32_t multiply_at_best(int64_t count) {
#ifdef __AMX_BF16__
    if (matrices_allowed()) {
        const WholeMatrices registers;
        for (; count > 0; count -= 4 * MATRIX_ROWS * LANES * 32) {
            multiply_matrices<0, 4, 6>(), multiply_matrices<1, 4, 7>();
            multiply_matrices<2, 5, 6>(), multiply_matrices<3, 5, 7>();
        }
        return 0;
    }
#endif
    return multiply_integers(count);
}
