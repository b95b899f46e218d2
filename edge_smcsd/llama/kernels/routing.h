// Which rows meet which weights. A dense matrix is a mixture of one expert, which every row chooses.
#pragma once
#include <algorithm>
#include <utility>

#include "interface.h"
#include "vector.h"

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

    void route(const Worker & worker, const Tensor * result, const uint8_t * tiles, int most_rows) {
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
                experts.push_back({tiles + expert * w->stride[2], first, count, (count + most_rows - 1) / most_rows});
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

// Neighbouring strips of one expert, which one thread multiplies by all of that expert's rows.
template <class Input> struct Panel {
    const Expert & expert;
    int64_t first_strip, strips;
    int64_t parts, strip_bytes;
    const Input * inputs;       // of all experts. A group's lie together, part by part
    float * const * outputs;    // by row
    const uint8_t * following;  // the weights that this thread will most likely need next

    const uint8_t * weights(int64_t strip) const { return expert.weights + strip * strip_bytes; }
};
