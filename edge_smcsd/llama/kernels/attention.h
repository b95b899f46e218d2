// FLASH_ATTN_EXT, with the KV cache read once for a whole batch and in the order of memory.
//
// A task takes one group of rows, a range of heads, and one part of the group's cells: every n-th tile. The parts'
// softmax states are merged at the end. A cell's part depends neither on which thread is quicker nor on the rows that
// follow it, so a chain of drafted tokens rounds exactly as plain decoding does.
#pragma once
#include "claims.h"
#include "tile.h"
#include "visibility.h"

struct CacheReader {
    int block, block_bytes;
    void (*score)(const Tile &, Upcoming &, bool), (*blend)(const Tile &, Upcoming &);

    template <class C> static const CacheReader * of() {
        static constexpr CacheReader reader{C::SIZE, C::BYTES, ::score<C>, ::blend<C>};
        return &reader;
    }
    static const CacheReader * of(const Tensor * cache) {
        switch (cache->type) {
            case TYPE_F16: return of<F16Cells>();
            case TYPE_Q8_0: return of<Q8Cells>();
            case TYPE_Q4_0: return of<Q4Cells>();
            default: return nullptr;
        }
    }
};

class Attention {
    static constexpr int MOST_PARTS = 16;
    static constexpr int PROMPT_ROWS = 64;  // a batch this large has work enough for all threads in one part
    static constexpr int GROUP_ROWS = 128;  // whose queries for one head stay in the L2 cache
    static constexpr int LARGEST_HEAD = 576;

    struct Task {
        const Group * group;
        int part, first_head, last_head;  // of the query heads; the last is excluded
    };

    const Tensor * result, * q, * k, * v;
    const int threads, key_size, value_size, heads, sharing, rows, parts;  // `sharing` query heads to a KV head
    const size_t query_bytes;
    const Scaling scaling;
    uint8_t * states = nullptr;  // [parts][heads][rows] of Query

    enum { SCALE, ALIBI, CAP };
    static float parameter(const Tensor * result, int which) { return load<float>(result->parameters + which); }

    // Spare tasks let fast cores take work off slow ones. Between two cores, that gains less than it costs.
    static int tasks_for(int threads) { return threads > 2 ? 2 * threads : threads; }

    Query * state(int part, int head, int row) const {
        return reinterpret_cast<Query *>(states + ((size_t(part) * heads + head) * rows + row) * query_bytes);
    }
    // Its tasks take one query head each.
    static bool is_prompt(const Group & group) { return group.rows >= PROMPT_ROWS; }
    int parts_of(const Group & group) const { return std::min<int>(parts, (group.cells.size() + TILE - 1) / TILE); }

    std::vector<Task> divide(const std::vector<Group> & groups) const {
        int whole = 0;
        for (const Group & group : groups) whole += parts_of(group);
        // Heads are split only as a last resort: a cell that is read in pieces comes at two thirds of the speed.
        const int kv_heads = heads / sharing;
        const int ranges = std::min(kv_heads, (tasks_for(threads) - 1) / std::max(1, whole) + 1);
        std::vector<Task> tasks;
        for (const Group & group : groups) {
            const auto boundary = [&](int i) { return is_prompt(group) ? i : kv_heads * i / ranges * sharing; };
            for (int part = 0; part < parts_of(group); part++)
                for (int i = 0; boundary(i) < heads; i++)
                    tasks.push_back({&group, part, boundary(i), boundary(i + 1)});
        }
        return tasks;
    }

    void begin(const Task & task) const {
        for (int head = task.first_head; head < task.last_head; head++)
            for (int row = task.group->first; row < task.group->first + task.group->rows; row++) {
                const uint8_t * from = q->data + head * q->stride[2] + row % q->shape[1] * q->stride[1] +
                                       row / q->shape[1] * q->stride[3];
                Query * query = state(task.part, head, row);
                query->total = Floats{}, query->peak = splat(NO_PEAK);
                for (int i = 0; i < value_size; i += LANES) store(query->sum() + i, Floats{});
                for (int i = 0; i < key_size; i += LANES)
                    store(query->sum() + value_size + i, load<Floats>(from + 4 * i));
            }
    }

    void run(const Task & task, float * widened) const {
        const Group & group = *task.group;
        const CacheReader & key_reader = *CacheReader::of(k), & value_reader = *CacheReader::of(v);
        const int cells = group.cells.size(), first_kv = task.first_head / sharing;
        const int together = std::min(sharing, task.last_head - task.first_head);  // query heads to a KV head
        const int kv_heads = (task.last_head - task.first_head) / together;
        const uint8_t * keys[2][TILE], * values[TILE];
        // The last tile is filled up with copies of the last cell, which no row sees.
        const auto locate = [&](const Tensor * cache, int first, const uint8_t ** found) {
            const uint8_t * head = cache->data + first_kv * cache->stride[2];
            for (int i = 0; i < TILE; i++)
                found[i] = head + group.cells[std::min(first + i, cells - 1)] * cache->stride[1];
        };
        const auto fetching = [&](const Tensor * cache, const CacheReader & reader, const uint8_t * const * found) {
            const int span = (kv_heads - 1) * cache->stride[2] + cache->shape[0] / reader.block * reader.block_bytes;
            return Upcoming{found, found + TILE - 1, found[0], found[0] + span, span, 0};
        };
        std::vector<Query *> queries(group.rows * together);
        std::vector<uint64_t> sees(queries.size());
        const auto move_heads = [&](int count, int by) {
            const ptrdiff_t bytes = by * ptrdiff_t(query_bytes * together * rows);
            for (int i = 0; i < count; i++)
                queries[i] = reinterpret_cast<Query *>(reinterpret_cast<uint8_t *>(queries[i]) + bytes);
        };

        begin(task);
        locate(k, task.part * TILE, keys[0]);
        for (int first = task.part * TILE, now = 0; first < cells; first += parts * TILE, now ^= 1) {
            int count = 0;
            for (int r = 0; r < group.rows; r++)
                if (const uint64_t bits = group.seen_by(r, first) & WHOLE_TILE)
                    for (int i = 0; i < together; i++)
                        queries[count] = state(task.part, task.first_head + i, group.first + r), sees[count++] = bits;
            locate(v, first, values), locate(k, first + parts * TILE, keys[now ^ 1]);

            const auto tile = [&](const Tensor * cache, const uint8_t * const * found, int h) {
                return Tile{found, h * cache->stride[2], int(cache->shape[0]), queries.data(), count, value_size, widened};
            };
            Upcoming upcoming = fetching(v, value_reader, values);
            for (int h = 0; h < kv_heads; h++, move_heads(count, 1)) {
                key_reader.score(tile(k, keys[now], h), upcoming, is_prompt(group));
                for (int i = 0; i < count; i++) queries[i]->weigh(sees[i], scaling, value_size);
            }
            move_heads(count, -kv_heads);
            upcoming = fetching(k, key_reader, keys[now ^ 1]);
            for (int h = 0; h < kv_heads; h++, move_heads(count, 1)) value_reader.blend(tile(v, values, h), upcoming);
        }
    }

    // A sink is a score that takes its share of the weight and has no value.
    void merge(int head, int row, int used_parts) const {
        const Tensor * sinks = result->source[4];
        const Floats sink = splat(sinks ? load<float>(sinks->data + 4 * head) / scaling.nats : -INFINITY);
        Floats peak = larger(sink, splat(NO_PEAK)), totals = {}, shares[MOST_PARTS];
        for (int p = 0; p < used_parts; p++) peak = larger(peak, state(p, head, row)->peak);
        for (int p = 0; p < used_parts; p++) {
            shares[p] = scaling.weight(state(p, head, row)->peak, peak);
            totals = multiply_add(shares[p], state(p, head, row)->total, totals);
        }
        float total = scaling.weight(sink, peak)[0];
        for (int lane = 0; lane < LANES; lane++) total += totals[lane];
        const float inverse = total ? 1 / total : 0;
        float * out = reinterpret_cast<float *>(result->data) + (size_t(row) * heads + head) * value_size;
        for (int i = 0; i < value_size; i += LANES) {
            Floats sum = {};
            for (int p = 0; p < used_parts; p++)
                sum = multiply_add(shares[p], load<Floats>(state(p, head, row)->sum() + i), sum);
            store(out + i, sum * inverse);
        }
    }

    size_t states_bytes() const { return size_t(parts) * heads * rows * query_bytes; }
    size_t widened_bytes() const { return 2 * TILE * std::max(key_size, value_size) * sizeof(float); }

  public:
    // Without ALiBi, a mask that llama.cpp passes in holds only 0 and -inf. One that the graph computes might not.
    static bool supports(const Tensor * result) {
        const Tensor * q = result->source[0], * k = result->source[1], * v = result->source[2], * mask = result->source[3];
        for (const Tensor * cache : {k, v})
            if (!CacheReader::of(cache) || cache->shape[0] % 16 || cache->shape[0] > LARGEST_HEAD || cache->shape[3] != 1)
                return false;
        return q->type == TYPE_F32 && k->shape[2] == v->shape[2] && parameter(result, SCALE) > 0 &&
               parameter(result, ALIBI) == 0 && parameter(result, CAP) >= 0 && mask &&
               mask->operation == NO_OPERATION && mask->shape[0] % LANES == 0 && mask->shape[1] == q->shape[1] &&
               mask->shape[2] == 1 && mask->shape[3] == q->shape[3];
    }

    Attention(const Tensor * result, int threads)
        : result(result), q(result->source[0]), k(result->source[1]), v(result->source[2]), threads(threads),
          key_size(k->shape[0]), value_size(v->shape[0]), heads(q->shape[2]), sharing(heads / k->shape[2]),
          rows(q->shape[1] * q->shape[3]), parts(rows < PROMPT_ROWS ? std::min(MOST_PARTS, tasks_for(threads)) : 1),
          query_bytes(sizeof(Query) + (key_size + value_size) * sizeof(float)),
          scaling(parameter(result, SCALE), parameter(result, CAP)) {}

    // A line for alignment, the states, and each thread's tile.
    size_t scratch_size() const { return 64 + states_bytes() + threads * widened_bytes(); }

    void compute(const Worker & worker, Claims && claims) {
        states = worker.scratch + 64 - uintptr_t(worker.scratch) % 64;
        // Each thread works out the same groups and tasks.
        const auto groups = group_rows(result->source[3], result->source[5], k->shape[1], GROUP_ROWS);
        const auto tasks = divide(groups);
        for (size_t i = worker.index; i < tasks.size(); i = worker.count + claims.take(1))
            run(tasks[i], reinterpret_cast<float *>(states + states_bytes() + worker.index * widened_bytes()));
        host.barrier(worker.pool);
        for (int head = heads * worker.index / worker.count; head < heads * (worker.index + 1) / worker.count; head++)
            for (const Group & group : groups)
                for (int row = group.first; row < group.first + group.rows; row++) merge(head, row, parts_of(group));
    }
};
