// The running softmax of one query, taken a tile of cells at a time.
#pragma once
#include <algorithm>
#include <cmath>

#include "vector.h"

constexpr int WIDE = 4, TILE = WIDE * LANES;  // vectors and cells to a tile
constexpr uint64_t WHOLE_TILE = ~0ull >> (64 - TILE);
constexpr float BITS_PER_NAT = 1.44269504f, NO_PEAK = -1e30f;
constexpr float NEGLIGIBLE = -64;  // a weight under 2^-64 is 0, which keeps subnormal numbers out

// 2^x = whole * (1 + fraction), for |x| <= 126. The polynomial is a minimax fit, good to float32's own rounding.
struct Power {
    Floats whole, fraction;
    INLINE explicit Power(Floats x) {
        constexpr float ROUNDER = 0x1.8p23f + 127;  // adding it leaves the biased exponent in the lowest bits
        const Floats rounded = x + ROUNDER, f = x - (rounded - ROUNDER);
        Floats series = splat(1.5353362e-4f);
#pragma GCC unroll 5
        for (float term : {1.3398874e-3f, 9.6184374e-3f, 5.5503325e-2f, 0.24022648f, 0.69314720f})
            series = multiply_add(series, f, splat(term));
        whole = Floats(Words(rounded) << 23), fraction = series * f;
    }
};

INLINE Floats exp2_below_0(Floats x) {
    const Power power(x);
    return x < NEGLIGIBLE ? Floats{} : multiply_add(power.whole, power.fraction, power.whole);
}

// By way of exp - 1, which keeps small arguments accurate.
INLINE Floats tanh_of(Floats x) {
    const Power power(larger(-larger(x * (-2 * BITS_PER_NAT), splat(NEGLIGIBLE)), splat(NEGLIGIBLE)));
    const Floats less_1 = multiply_add(power.whole, power.fraction, power.whole - 1);
    return less_1 / (less_1 + 2);
}

// A cell's logit is scale * q·k, or under a soft cap, cap * tanh(scale * q·k / cap). Its score leaves out the first
// factor, which is applied only to differences from the peak: that rounds less.
struct Scaling {
    float into_tanh, nats;  // into_tanh is 0 without a cap

    Scaling(float scale, float cap) : into_tanh(cap ? scale / cap : 0), nats(cap ? cap : scale) {}
    INLINE Floats weight(Floats score, Floats peak) const { return exp2_below_0((score - peak) * (nats * BITS_PER_NAT)); }
};

// In memory it is followed by the weighted sum of the values, and then by the query itself.
struct alignas(64) Query {
    float weights[TILE];  // the tile's scores, until `weigh` makes them weights
    Floats total, peak;   // the weights' sum, spread over the lanes; the highest score, in every lane

    INLINE float * sum() { return reinterpret_cast<float *>(this + 1); }

    // `sees` has a bit for each cell of the tile.
    INLINE void weigh(uint64_t sees, Scaling scaling, int value_size) {
        Floats x[WIDE];
#pragma GCC unroll 4
        for (int w = 0; w < WIDE; w++) x[w] = load<Floats>(weights + w * LANES);
        if (scaling.into_tanh)
#pragma GCC unroll 4
            for (Floats & score : x) score = tanh_of(score * scaling.into_tanh);
        if (sees != WHOLE_TILE)
#pragma GCC unroll 4
            for (int w = 0; w < WIDE; w++)
                x[w] = splat(int32_t(sees >> w * LANES)) >> lane_numbers() & 1 ? x[w] : splat(-INFINITY);
        if (const Floats top = larger(larger(x[0], x[1]), larger(x[2], x[3])); any_above(top, peak)) {
            float highest = top[0];
#pragma GCC unroll 16
            for (int lane = 1; lane < LANES; lane++) highest = std::max(highest, top[lane]);
            const Floats shrink = scaling.weight(peak, splat(highest));
            for (int i = 0; i < value_size; i += LANES) store(sum() + i, load<Floats>(sum() + i) * shrink);
            total *= shrink, peak = splat(highest);
        }
#pragma GCC unroll 4
        for (int w = 0; w < WIDE; w++) store(weights + w * LANES, x[w] = scaling.weight(x[w], peak));
        total += (x[0] + x[1]) + (x[2] + x[3]);
    }
};
