// MUL_MAT and MUL_MAT_ID, shared among threads. A dense matrix is a mixture of one expert, which every row chooses.
#pragma once
#include <algorithm>
#include <atomic>

#include "interface.h"
#include "product.h"

constexpr int64_t PREFETCH_BYTES = 512 * LANES;  // enough to cover the memory's latency
constexpr int64_t MIN_CLAIM_BYTES = 65536;       // a smaller claim costs more than it evens out
constexpr int64_t PANEL_BYTES = 131072;          // weights that stay in the L2 cache while all rows pass over them
constexpr size_t COUNTER_BYTES = 64;             // the work counter has a cache line of its own

// An expert that some rows chose. They go through the kernel in groups of nearly equal size.
struct Expert {
    const uint8_t * weights;
    int64_t first, rows, groups;
    int64_t start(int64_t group) const { return first + rows * group / groups; }
};

// A product's rows, sorted by expert.
struct Routing {
    std::vector<const float *> inputs;
    std::vector<float *> outputs;
    std::vector<Expert> experts;

    static int64_t rows_of(const Tensor * result) { return result->shape[1] * result->shape[2] * result->shape[3]; }

    void route(const Worker & worker, const Tensor * result, int most_rows) {
        const Tensor * w = result->source[0], * x = result->source[1];
        const Tensor * ids = result->operation == EXPERT_PRODUCT ? result->source[2] : nullptr;
        const int64_t rows = rows_of(result), across = result->shape[1];
        const auto chosen = [&](int64_t row) {
            return ids ? load<int32_t>(ids->data + row % across * ids->stride[0] + row / across * ids->stride[1]) : 0;
        };
        inputs.resize(rows), outputs.resize(rows), experts.clear(), next.assign(w->shape[2], 0);
        for (int64_t row = 0; row < rows; row++)
            if (const int32_t expert = chosen(row); expert >= 0) next[expert]++;
        for (int64_t expert = 0, first = 0; expert < w->shape[2]; expert++)
            if (const int64_t count = std::exchange(next[expert], first)) {
                experts.push_back({w->data + expert * w->stride[2], first, count, (count + most_rows - 1) / most_rows});
                first += count;
            }
        for (int64_t row = 0; row < rows; row++) {
            float * output = reinterpret_cast<float *>(result->data) + row * result->shape[0];
            if (const int32_t expert = chosen(row); expert >= 0) {
                // A token's experts may share one input.
                const int64_t plane = row / across, at = next[expert]++;
                const size_t offset = row % across % x->shape[1] * x->stride[1] + plane % x->shape[2] * x->stride[2] +
                                      plane / x->shape[2] * x->stride[3];
                inputs[at] = reinterpret_cast<const float *>(x->data + offset);
                outputs[at] = output;
            } else if (worker.index == 0) std::fill_n(output, result->shape[0], 0.f);
        }
    }

  private:
    std::vector<int64_t> next;  // by expert: where its next row goes
};

template <class F> size_t multiply_scratch(const Tensor * result) {
    return COUNTER_BYTES + result->source[0]->shape[0] / 32 * Routing::rows_of(result) * sizeof(Input<F>);
}

// Only the first `outputs` are computed.
template <class F> void multiply(const Worker & worker, const Tensor * result, Routing & routing, int64_t outputs) {
    static constexpr auto kernels = strips_by_rows<F>(std::make_integer_sequence<int, MOST_ROWS<F>>());
    routing.route(worker, result, MOST_ROWS<F>);
    const Tensor * w = result->source[0];
    const auto & experts = routing.experts;
    if (experts.empty()) return;
    const int64_t parts = w->shape[0] / 32, blocks = parts / F::PARTS, strip_bytes = blocks * STRIP * F::BYTES;
    // The work is numbered by strip, through all the chosen experts.
    const int64_t each = outputs / STRIP, strips = each * experts.size();
    const auto weights = [&](int64_t strip) { return experts[strip / each].weights + strip % each * strip_bytes; };
    auto & claimed = *reinterpret_cast<std::atomic<int64_t> *>(worker.scratch);
    auto * inputs = reinterpret_cast<Input<F> *>(worker.scratch + COUNTER_BYTES);

    // Claims shrink as the work runs out, so a slow core holds the others up for one small claim at most.
    const int64_t least = std::max<int64_t>(1, MIN_CLAIM_BYTES / strip_bytes / experts.back().groups);
    const auto claim_size = [&](int64_t from) { return std::max(least, (strips - from) / (2 * worker.count)); };
    const int64_t opening = claim_size(0);
    int64_t begin = worker.index * opening, size = opening;
    if (worker.index == 0) claimed.store(worker.count * opening, std::memory_order_relaxed);
    if (begin < strips)
        for (int64_t at = 0; at < PREFETCH_BYTES; at += 64) __builtin_prefetch(weights(begin) + at);

    const int64_t first_part = parts * worker.index / worker.count, last_part = parts * (worker.index + 1) / worker.count;
    for (const Expert & expert : experts)
        for (int64_t g = 0; g < expert.groups; g++)
            for (int64_t first = expert.start(g), n = expert.start(g + 1) - first, r = 0; r < n; r++)
                for (int64_t p = first_part; p < last_part; p++)
                    quantize<F>(routing.inputs[first + r] + 32 * p, inputs[first * parts + p * n + r]);
    host.barrier(worker.pool);

    while (begin < strips) {
        for (const int64_t end = std::min(begin + size, strips); begin < end;) {
            const Expert & expert = experts[begin / each];
            const int64_t groups = expert.groups, from = begin % each;
            const int64_t panel = groups == 2 ? 1 : groups == 1 ? each : std::max<int64_t>(1, PANEL_BYTES / strip_bytes);
            const int64_t count = std::min({panel, end - begin, each - from});
            // Several groups take turns to fetch the next panel, so that memory is busy while they compute.
            Ahead later{groups > 1 ? weights(std::min(begin + count, strips - 1)) : weights(begin) + PREFETCH_BYTES,
                        int((strip_bytes / parts + groups - 1) / groups)};
            for (int64_t g = 0; g < groups; g++)
                for (int64_t first = expert.start(g), n = expert.start(g + 1) - first, s = from; s < from + count; s++)
                    kernels[n - 1](expert.weights + s * strip_bytes, blocks, inputs + first * parts,
                                   &routing.outputs[first], s * STRIP, later);
            begin += count;
        }
        size = claim_size(claimed.load(std::memory_order_relaxed));
        begin = claimed.fetch_add(size, std::memory_order_relaxed);
    }
}
