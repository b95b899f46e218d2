// MUL_MAT and MUL_MAT_ID, shared among threads. A `Method` does the arithmetic, and has:
//
//   Input, prepare   32 inputs of a row, as it wants them
//   most_rows        to a group, for a matrix of so many parts
//   panel_bytes      of weights, which stay in a cache while so many groups pass over them
//   TOGETHER         strips that it takes at a time
//   run              multiplies a Panel. Each thread has a Method of its own for the length of a product
#pragma once
#include <algorithm>

#include "claims.h"
#include "product.h"
#include "routing.h"
#ifdef __AMX_BF16__
#include "bfloat_product.h"
#else
#include "unpacked_product.h"
#endif

constexpr int64_t MIN_CLAIM_BYTES = 65536;  // a smaller claim costs more than it evens out
constexpr int64_t MOST_OWN_INPUTS = 128;    // each thread prepares so many for itself sooner than it would meet the others
constexpr size_t OVERREAD_BYTES = 1024;     // a method may read so far past the last input

// Calls `visit` with a null pointer to the method that suits this product.
template <class F, class Visit> void with_method(const Tensor * result, Visit visit) {
    [[maybe_unused]] const int64_t rows = Routing::rows_of(result) / result->source[0]->shape[2];  // to an expert
#ifdef __AMX_BF16__
    if constexpr (F::BITS <= 8)  // F16 would lose precision
        if (rows >= LEAST_MATRIX_ROWS && matrices_allowed()) return visit(static_cast<BfloatProduct<F> *>(nullptr));
#else
    if constexpr (UNPACKING_PAYS<F>)
        if (rows >= LEAST_UNPACKED_ROWS) return visit(static_cast<UnpackedProduct<F> *>(nullptr));
#endif
    visit(static_cast<IntegerProduct<F> *>(nullptr));
}

// Where a product's prepared inputs lie in the scratch memory: one copy for all threads, or one for each.
template <class Input> struct InputCopies {
    bool are_own;
    size_t bytes;  // of one, in whole cache lines

    explicit InputCopies(const Tensor * result) {
        const int64_t count = result->source[0]->shape[0] / 32 * Routing::rows_of(result);
        are_own = count <= MOST_OWN_INPUTS;
        bytes = (count * sizeof(Input) + OVERREAD_BYTES) / 64 * 64 + 64;
    }
    size_t scratch_size(int threads) const { return 64 + bytes * (are_own ? threads : 1); }
    Input * of(const Worker & worker) const {
        return reinterpret_cast<Input *>(worker.scratch + 64 - uintptr_t(worker.scratch) % 64 + bytes * (are_own ? worker.index : 0));
    }
};

template <class Method> size_t multiply_scratch(Method *, const Tensor * result, int threads) {
    return InputCopies<typename Method::Input>(result).scratch_size(threads);
}

template <class Method> const typename Method::Input * prepared(const Worker & worker, const Tensor * result, const Routing & routing) {
    const InputCopies<typename Method::Input> copies(result);
    auto * inputs = copies.of(worker);
    const int64_t parts = result->source[0]->shape[0] / 32;
    const int64_t first_part = copies.are_own ? 0 : parts * worker.index / worker.count;
    const int64_t last_part = copies.are_own ? parts : parts * (worker.index + 1) / worker.count;
    for (const Expert & expert : routing.experts)
        for (int64_t g = 0; g < expert.groups; g++)
            for (int64_t first = expert.start(g), n = expert.start(g + 1) - first, r = 0; r < n; r++)
                for (int64_t p = first_part; p < last_part; p++)
                    Method::prepare(routing.inputs[first + r] + 32 * p, inputs[first * parts + p * n + r]);
    if (!copies.are_own) host.barrier(worker.pool);
    return inputs;
}

// Only the first `outputs` are computed. `tiles` are the weights, repacked.
template <class Method>
void multiply(Method *, const Worker & worker, Tensor * result, const uint8_t * tiles, Routing & routing, int64_t outputs) {
    const Tensor * w = result->source[0];
    const int64_t parts = w->shape[0] / 32, strip_bytes = STRIP * w->stride[1];
    routing.route(worker, result, tiles, Method::most_rows(parts));
    const auto & experts = routing.experts;
    if (experts.empty()) return;
    // The work is numbered by strip, through all the chosen experts.
    const int64_t each = outputs / STRIP, strips = each * experts.size();
    const auto weights = [&](int64_t strip) { return experts[strip / each].weights + strip % each * strip_bytes; };
    const auto whole = [](int64_t count) { return std::max<int64_t>(1, count / Method::TOGETHER) * Method::TOGETHER; };

    // Claims shrink as the work runs out, so a slow core holds the others up for one small claim at most. Each thread can
    // have equally many of the smallest.
    const int64_t claims_each = std::max<int64_t>(1, strips * strip_bytes * experts.back().groups / MIN_CLAIM_BYTES / worker.count);
    const int64_t least = (strips - 1) / (claims_each * worker.count) + 1;
    const auto claim_size = [&](int64_t from) { return whole(std::max(least, (strips - from) / (2 * worker.count))); };
    const int64_t opening = claim_size(0), opened = worker.count * opening;  // the first claims need no counter
    int64_t begin = worker.index * opening, size = opening;
    if (begin < strips)
        for (int64_t at = 0; at < PREFETCH_BYTES; at += 64) __builtin_prefetch(weights(begin) + at);

    Method method;
    const auto * inputs = prepared<Method>(worker, result, routing);
    const auto run_claim = [&] {
        for (const int64_t end = std::min(begin + size, strips); begin < end;) {
            const Expert & expert = experts[begin / each];
            const int64_t from = begin % each;
            const int64_t panel = whole(Method::panel_bytes(expert.groups) / strip_bytes);
            const int64_t count = std::min({panel, end - begin, each - from});
            begin += count;
            const uint8_t * following = weights(std::min(begin, strips - 1));
            method.run({expert, from, count, parts, strip_bytes, inputs, routing.outputs.data(), following});
        }
    };
    run_claim();
    if (opened >= strips) return;
    for (Claims claims(result, worker); begin < strips;) {
        size = claim_size(opened + claims.so_far());
        begin = opened + claims.take(size);
        run_claim();
    }
}
