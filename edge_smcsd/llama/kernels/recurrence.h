// A hybrid's own operations: the gated delta rule, and the moving of states and their snapshots. ggml makes four passes
// over a state for each token, and moves each state on one thread.
#pragma once
#include <algorithm>
#include <cmath>

#include "interface.h"
#include "vector.h"

constexpr int64_t LARGEST_STATE = 256;  // a head's side
constexpr int64_t LONG_ROW = 4096;      // floats: worth sharing among threads
constexpr int64_t SHORT_ROW = 8;        // and too few for a call of memcpy

struct Share {
    int64_t begin, end;
    Share(const Worker & worker, int64_t count)
        : begin(count * worker.index / worker.count), end(count * (worker.index + 1) / worker.count) {}
};

inline float * at(const Tensor * t, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
    return reinterpret_cast<float *>(t->data + i1 * t->stride[1] + i2 * t->stride[2] + i3 * t->stride[3]);
}

inline bool rows_of_floats(const Tensor * t) { return t->type == TYPE_F32 && t->stride[0] == sizeof(float); }
inline bool is_list(const Tensor * t) { return t->type == TYPE_I32 && t->shape[1] * t->shape[2] * t->shape[3] == 1; }
inline int32_t entry(const Tensor * list, int64_t i) { return load<int32_t>(list->data + i * list->stride[0]); }

// For each row m of a head's state:  d = β·(v − e^g·m·k),  m ← e^g·m + d·k,  output = m·q / √size.
// Rows do not depend on each other, so four stay in the L1 cache through all the tokens.
struct DeltaRule {
    static bool supports(const Tensor * result) {
        const int64_t size = result->source[2]->shape[0];
        return size % 16 == 0 && size <= LARGEST_STATE && result->source[3]->shape[0] == 1 &&
               result->source[0]->shape[3] == result->source[2]->shape[3];
    }

    static void compute(const Worker & worker, Tensor * result) {
        const Tensor * q = result->source[0], * k = result->source[1], * v = result->source[2];
        const int64_t size = v->shape[0], heads = v->shape[1], tokens = v->shape[2], sequences = v->shape[3];
        // After the outputs come the snapshots, the newest first.
        float * outputs = at(result, 0), * snapshots = outputs + size * heads * tokens * sequences;
        const int64_t kept = result->parameters[0], each = size * size * heads * sequences;
        const float scale = 1 / std::sqrt(float(size));
        static thread_local std::vector<float> decays;
        decays.resize(tokens);
        const Share share(worker, heads * sequences);
        for (int64_t n = share.begin; n < share.end; n++) {
            const int64_t head = n % heads, sequence = n / heads;
            for (int64_t t = 0; t < tokens; t++) decays[t] = std::exp(*at(result->source[3], head, t, sequence));
            for (int64_t j = 0; j < size; j += 4) {
                alignas(64) float passing[4 * LARGEST_STATE];
                const float * from = at(result->source[5], j, head, sequence);
                for (int64_t t = 0, age = tokens - 1; t < tokens; t++, age--) {
                    const float * key = at(k, head % k->shape[1], t, sequence);
                    const float * query = at(q, head % q->shape[1], t, sequence), * value = at(v, head, t, sequence) + j;
                    const float beta = *at(result->source[4], head, t, sequence);
                    float * to = age < kept ? snapshots + age * each + (n * size + j) * size : passing, totals[4];
                    Floats sums[4] = {}, deltas[4];
                    for (int64_t i = 0; i < size; i += LANES)
#pragma GCC unroll 4
                        for (int r = 0; r < 4; r++)
                            sums[r] = multiply_add(load<Floats>(from + r * size + i), load<Floats>(key + i), sums[r]);
                    store_totals(totals, sums);
#pragma GCC unroll 4
                    for (int r = 0; r < 4; r++) deltas[r] = splat(beta * (value[r] - decays[t] * totals[r])), sums[r] = Floats{};
                    const Floats decay = splat(decays[t]);
                    for (int64_t i = 0; i < size; i += LANES)
#pragma GCC unroll 4
                        for (int r = 0; r < 4; r++) {
                            const Floats row = multiply_add(deltas[r], load<Floats>(key + i), decay * load<Floats>(from + r * size + i));
                            store(to + r * size + i, row);
                            sums[r] = multiply_add(row, load<Floats>(query + i), sums[r]);
                        }
                    store_totals(totals, sums);
                    for (int r = 0; r < 4; r++) outputs[((sequence * tokens + t) * heads + head) * size + j + r] = scale * totals[r];
                    from = to;
                }
            }
        }
    }
};

// Each thread moves the part of a state that it computes.
inline void copy_part(const Worker & worker, float * to, const float * from, int64_t length) {
    const Share share(worker, length);
    std::copy(from + share.begin, from + share.end, to + share.begin);
}

struct ReadStates {
    static bool supports(const Tensor * result) {
        return rows_of_floats(result->source[0]) && is_list(result->source[1]) && result->shape[0] >= LONG_ROW;
    }

    static void compute(const Worker & worker, Tensor * result) {
        for (int64_t i = 0; i < result->shape[1]; i++)
            copy_part(worker, at(result, i), at(result->source[0], entry(result->source[1], i)), result->shape[0]);
    }
};

struct WriteStates {
    static bool supports(const Tensor * result) {
        const Tensor * from = result->source[0];
        return rows_of_floats(from) && rows_of_floats(result) && std::equal(from->shape, from->shape + 4, result->shape) &&
               result->shape[0] >= LONG_ROW && result->shape[3] == 1;
    }

    static void compute(const Worker & worker, Tensor * result) {
        for (int64_t i2 = 0; i2 < result->shape[2]; i2++)
            for (int64_t i1 = 0; i1 < result->shape[1]; i1++)
                copy_part(worker, at(result, i1, i2), at(result->source[0], i1, i2), result->shape[0]);
    }
};

// A convolution's snapshots: a few floats for each channel.
struct WriteWindows {
    static bool supports(const Tensor * result) {
        return rows_of_floats(result) && rows_of_floats(result->source[0]) && is_list(result->source[1]) &&
               result->shape[0] <= SHORT_ROW;
    }

    static void compute(const Worker & worker, Tensor * result) {
        const Tensor * windows = result->source[0];
        const Share share(worker, windows->shape[2]);
        const int64_t length = windows->shape[0], from_step = windows->stride[2] / 4, to_step = result->stride[2] / 4;
        for (int64_t sequence = 0; sequence < windows->shape[3]; sequence++)
            for (int64_t age = 0; age < windows->shape[1]; age++) {
                const float * from = at(windows, age, 0, sequence);
                float * to = at(result, entry(result->source[1], age), 0, sequence);
                for (int64_t i = 0; i < length; i++)
                    for (int64_t channel = share.begin; channel < share.end; channel++)
                        to[channel * to_step + i] = from[channel * from_step + i];
            }
    }
};
