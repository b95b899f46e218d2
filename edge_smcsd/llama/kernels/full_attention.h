// FLASH_ATTN_EXT without a mask, as in the encoder of a picture: every row attends to every cell.
//
// A task takes one head and one group of rows. Heads may have any size, such as SigLIP's 72, so each tile is copied with
// zeros up to whole vectors.
#pragma once
#include "claims.h"
#include "tile.h"

class FullAttention {
    static constexpr int GROUP_ROWS = 256;  // whose queries stay in the L2 cache
    static constexpr int LARGEST_HEAD = 256;
    static constexpr int LEAST_ROWS = 32;

    const Tensor * result, * q, * k, * v;
    const int threads, size, padded, rows, cells;
    const size_t query_bytes;
    const Scaling scaling;

    enum { SCALE, ALIBI, CAP };
    static float parameter(const Tensor * result, int which) { return load<float>(result->parameters + which); }

    size_t queries_bytes() const { return GROUP_ROWS * query_bytes; }
    size_t widened_bytes() const { return 2 * TILE * padded * sizeof(float); }
    size_t copy_bytes() const { return TILE * padded * sizeof(uint16_t); }
    size_t own_bytes() const { return queries_bytes() + widened_bytes() + copy_bytes(); }

    struct Task {
        int picture, head, first_row, rows;
    };

    void begin(const Task & task, uint8_t * states, Query ** queries) const {
        const uint8_t * from = q->data + task.picture * q->stride[3] + task.head * q->stride[2];
        memset(states, 0, task.rows * query_bytes);
        for (int r = 0; r < task.rows; r++) {
            queries[r] = reinterpret_cast<Query *>(states + r * query_bytes);
            queries[r]->peak = splat(NO_PEAK);
            memcpy(queries[r]->sum() + padded, from + (task.first_row + r) * q->stride[1], size * sizeof(float));
        }
    }

    // The last tile is filled up with the last cell, which no row sees there.
    void copy_tile(const Tensor * from, const Task & task, int first, uint8_t * to) const {
        const int kv_head = task.head / (q->shape[2] / from->shape[2]);
        const uint8_t * head = from->data + task.picture * from->stride[3] + kv_head * from->stride[2];
        for (int i = 0; i < TILE; i++)
            memcpy(to + 2 * padded * i, head + std::min(first + i, cells - 1) * from->stride[1], 2 * size);
    }

    void finish(const Task & task, Query * const * queries) const {
        for (int r = 0; r < task.rows; r++) {
            float total = 0;
            for (int lane = 0; lane < LANES; lane++) total += queries[r]->total[lane];
            float * sum = queries[r]->sum();
            for (int i = 0; i < padded; i += LANES) store(sum + i, load<Floats>(sum + i) * (1 / total));
            const size_t row = size_t(task.picture) * rows + task.first_row + r;
            memcpy(result->data + (row * q->shape[2] + task.head) * size * sizeof(float), sum, size * sizeof(float));
        }
    }

    void run(const Task & task, uint8_t * own) const {
        Query * queries[GROUP_ROWS];
        uint8_t * const copy = own + queries_bytes() + widened_bytes();
        const uint8_t * copied[TILE];
        for (int i = 0; i < TILE; i++) copied[i] = copy + 2 * padded * i;
        const Tile tile{copied, 0, padded, queries, task.rows, padded, reinterpret_cast<float *>(own + queries_bytes())};
        Upcoming nothing{copied, copied, copy, copy + copy_bytes(), int(copy_bytes()), 0};

        begin(task, own, queries);
        memset(copy, 0, copy_bytes());
        for (int first = 0; first < cells; first += TILE) {
            const uint64_t sees = WHOLE_TILE >> std::max(0, first + TILE - cells);
            copy_tile(k, task, first, copy);
            score<F16Cells>(tile, nothing, true);
            for (int r = 0; r < task.rows; r++) queries[r]->weigh(sees, scaling, padded);
            copy_tile(v, task, first, copy);
            blend<F16Cells>(tile, nothing);
        }
        finish(task, queries);
    }

  public:
    static bool supports(const Tensor * result) {
        const Tensor * q = result->source[0], * k = result->source[1], * v = result->source[2];
        const bool has_mask_or_sinks = result->source[3] || result->source[4];
        for (const Tensor * cells : {k, v})
            if (cells->type != TYPE_F16 || cells->shape[0] != q->shape[0] || cells->shape[3] != q->shape[3]) return false;
        return !has_mask_or_sinks && q->type == TYPE_F32 && q->shape[0] <= LARGEST_HEAD && q->shape[1] >= LEAST_ROWS &&
               parameter(result, SCALE) > 0 && parameter(result, CAP) >= 0;
    }

    FullAttention(const Tensor * result, int threads)
        : result(result), q(result->source[0]), k(result->source[1]), v(result->source[2]), threads(threads),
          size(q->shape[0]), padded((size + 15) / 16 * 16), rows(q->shape[1]), cells(k->shape[1]),
          query_bytes(sizeof(Query) + 2 * padded * sizeof(float)), scaling(parameter(result, SCALE), parameter(result, CAP)) {}

    // A line for alignment, and each thread's own.
    size_t scratch_size() const { return 64 + threads * own_bytes(); }

    void compute(const Worker & worker, Claims && claims) const {
        uint8_t * const own = worker.scratch + 64 - uintptr_t(worker.scratch) % 64 + worker.index * own_bytes();
        const int groups = (rows + GROUP_ROWS - 1) / GROUP_ROWS, heads = q->shape[2];
        for (int i = worker.index; i < q->shape[3] * heads * groups; i = worker.count + claims.take(1)) {
            const int first = rows * (i % groups) / groups, last = rows * (i % groups + 1) / groups;
            run({i / groups / heads, i / groups % heads, first, last - first}, own);
        }
    }
};
