// Attention's two products on one tile of cells and one KV head: queries × keys, and weights × values.
// A query's arithmetic is the same however many others go with it, except that a prompt's keys are transposed.
#pragma once
#include <type_traits>

#include "softmax.h"

// How each type of cache is read: vector i of a block of SIZE numbers.
struct F32Cells {
    static constexpr int SIZE = LANES, BYTES = 4 * LANES;
    static INLINE Floats read(const uint8_t * block, int) { return load<Floats>(block); }
};

struct F16Cells {
    static constexpr int SIZE = LANES, BYTES = 2 * LANES;
    static INLINE Floats read(const uint8_t * block, int) { return from_halves(block); }
};

struct Q8Cells {
    static constexpr int SIZE = 32, BYTES = 34;
    static INLINE Floats read(const uint8_t * block, int i) { return floats(from_bytes(block + 2 + i * LANES)) * splat_half(block); }
};

struct Q4Cells {
    static constexpr int SIZE = 32, BYTES = 18;
    static INLINE Floats read(const uint8_t * block, int i) {
        return floats((from_bytes(block + 2 + i * LANES % 16) >> i * LANES / 16 * 4 & 15) - 8) * splat_half(block);
    }
};

// Vector i of the numbers that begin at a block.
template <class C> INLINE Floats vector_of(const uint8_t * blocks, int i) {
    constexpr int VECTORS = C::SIZE / LANES;
    return C::read(blocks + i / VECTORS * C::BYTES, i % VECTORS);
}

// Fetches the next tile in the order of memory, a little at each step of the work on this one.
struct Upcoming {
    static constexpr int MOST = 8 * LANES;  // bytes to a step: WIDE vectors of F16
    const uint8_t * const * cell, * const * last;
    const uint8_t * next, * end;
    int span, pace;  // bytes to a cell, and to a step

    INLINE void step() {
#pragma GCC unroll 2
        for (int at = 0; at < MOST; at += 64) __builtin_prefetch(next + at, 0, 2);
        if (__builtin_expect((next += pace) >= end, 0)) cell += cell != last, next = *cell, end = next + span;
    }
};

// One head's keys or values in each of the tile's cells, and the queries that want them.
struct Tile {
    const uint8_t * const * cells;
    size_t offset;  // of the head in a cell
    int size;       // of the head
    Query * const * queries;
    int count;
    int query_at;     // where a query's numbers are, from its sum
    float * widened;  // room for 2 * TILE * size floats
};

// Call `visit` with blocks of queries that fit the registers. The blocks are of nearly equal size.
template <int Q = MAX_QUERIES, class Visit> INLINE void in_blocks(Query * const * queries, int count, Visit visit) {
    for (; count >= Q && (Q == 1 || count > (count + Q - 1) / Q * (Q - 1)); queries += Q, count -= Q)
        visit(std::integral_constant<int, Q>(), queries);
    if constexpr (Q > 1) in_blocks<Q - 1>(queries, count, visit);
}

// Dot products of Q queries with four keys at a time.
template <class C, int Q, class Row> void dots(Row key, const Tile & tile, Query * const * queries, Upcoming & later) {
    Upcoming upcoming = later;
    const int size = tile.size;
    const float * query[Q];
#pragma GCC unroll 8
    for (int q = 0; q < Q; q++) query[q] = queries[q]->sum() + tile.query_at;
    for (int cell = 0; cell < TILE; cell += 4) {
        const uint8_t * keys[4] = {key(cell), key(cell + 1), key(cell + 2), key(cell + 3)};
        Floats sum[Q][4] = {};
        for (int64_t at = 0, byte = 0; at < size; at += C::SIZE, byte += C::BYTES)
#pragma GCC unroll 4
            for (int i = 0; i < C::SIZE / LANES; i++) {
                upcoming.step();
#pragma GCC unroll 4
                for (int c = 0; c < 4; c++) {
                    const Floats k = C::read(keys[c] + byte, i);
#pragma GCC unroll 8
                    for (int q = 0; q < Q; q++) sum[q][c] = multiply_add(load<Floats>(query[q] + at + i * LANES), k, sum[q][c]);
                }
            }
#pragma GCC unroll 8
        for (int q = 0; q < Q; q++) store_totals(queries[q]->weights + cell, sum[q]);
    }
    later = upcoming;
}

// out[Q][W vectors] (+)= left[Q][n] × right[n][W vectors], with both `left` and `out` inside the queries.
template <class C, int Q, int W, bool ADD, class Row>
void product(Query * const * queries, int left_at, int n, Row right, int out_at, Upcoming & later) {
    Upcoming upcoming = later;
    float * own[Q];
    Floats sum[Q][W];
#pragma GCC unroll 8
    for (int q = 0; q < Q; q++) {
        own[q] = queries[q]->sum() + left_at;
#pragma GCC unroll 4
        for (int w = 0; w < W; w++) sum[q][w] = ADD ? load<Floats>(queries[q]->sum() + out_at + w * LANES) : Floats{};
    }
    for (int64_t first = 0; first < n; first += 4)
#pragma GCC unroll 4
        for (int64_t j = first; j < first + 4; j++) {
            if (j == first || !std::is_same_v<C, F32Cells>) upcoming.step();
            const uint8_t * row = right(j);
#pragma GCC unroll 4
            for (int w = 0; w < W; w++) {
                const Floats x = vector_of<C>(row, w);
#pragma GCC unroll 8
                for (int q = 0; q < Q; q++) sum[q][w] = multiply_add(splat(own[q][j]), x, sum[q][w]);
            }
        }
#pragma GCC unroll 8
    for (int q = 0; q < Q; q++)
#pragma GCC unroll 4
        for (int w = 0; w < W; w++) store(queries[q]->sum() + out_at + w * LANES, sum[q][w]);
    later = upcoming;
}

constexpr int WEIGHTS_AT = -int(sizeof(Query) / sizeof(float));  // from a query's sum

INLINE auto stored_rows(const uint8_t * const * cells, size_t offset) {
    return [=](int64_t cell) { return cells[cell] + offset; };
}

INLINE auto float_rows(const float * first, int64_t stride) {
    return [=](int64_t row) { return reinterpret_cast<const uint8_t *>(first + row * stride); };
}

template <class C> void widen(const Tile & tile, Upcoming & later) {
    Upcoming upcoming = later;
    float * to = tile.widened;
    for (int cell = 0, size = tile.size; cell < TILE; cell++) {
        const uint8_t * block = tile.cells[cell] + tile.offset;
        for (int at = 0; at < size; at += C::SIZE, block += C::BYTES) {
            if (at % TILE == 0) upcoming.step();
#pragma GCC unroll 4
            for (int i = 0; i < C::SIZE / LANES; i++, to += LANES) store(to, C::read(block, i));
        }
    }
    later = upcoming;
}

// Whether this many queries repay widening the tile once, rather than in each pass.
template <class C> bool worth_widening(int queries) { return queries > (std::is_same_v<C, F16Cells> ? 2 : 1) * MAX_QUERIES; }

inline int passes(int queries) { return (queries + MAX_QUERIES - 1) / MAX_QUERIES; }

// Spread the fetching over the steps to come, which are counted in quarters of a pass over the tile.
template <class C> INLINE void set_pace(Upcoming & upcoming, int quarters) {
    upcoming.pace = (4 * TILE * C::BYTES / C::SIZE + quarters - 1) / quarters;
}

template <class C> void score(const Tile & tile, Upcoming & upcoming) {
    const bool wide = worth_widening<C>(tile.count);
    set_pace<C>(upcoming, 4 * (wide + passes(tile.count)));
    if (wide) widen<C>(tile, upcoming);
    in_blocks(tile.queries, tile.count, [&](auto count, Query * const * queries) {
        if (wide) dots<F32Cells, count>(float_rows(tile.widened, tile.size), tile, queries, upcoming);
        else dots<C, count>(stored_rows(tile.cells, tile.offset), tile, queries, upcoming);
    });
}

// For many queries. With the keys transposed a lane is a cell, and nothing is summed across lanes.
template <class C> void score_transposed(const Tile & tile, Upcoming & upcoming) {
    set_pace<C>(upcoming, 4 + passes(tile.count));
    widen<C>(tile, upcoming);
    float * transposed = tile.widened + TILE * tile.size;
    for (int cell = 0; cell < TILE; cell += 4)
        for (int i = 0; i < tile.size; i += 4)
            transpose_4x4(tile.widened + cell * tile.size + i, tile.size, transposed + i * TILE + cell, TILE);
    in_blocks(tile.queries, tile.count, [&](auto count, Query * const * queries) {
        product<F32Cells, count, WIDE, false>(queries, tile.query_at, tile.size, float_rows(transposed, TILE), WEIGHTS_AT, upcoming);
    });
}

// The head's numbers from `at` on, W vectors at a time and then fewer.
template <class C, int W, class Rows> INLINE void blend_from(int at, Rows rows, const Tile & tile, Upcoming & upcoming) {
    for (; at + W * LANES <= tile.size; at += W * LANES)
        in_blocks(tile.queries, tile.count, [&](auto count, Query * const * queries) {
            product<C, count, W, true>(queries, WEIGHTS_AT, TILE, rows(at), at, upcoming);
        });
    if constexpr (W * LANES > std::max(16, C::SIZE)) blend_from<C, W / 2>(at, rows, tile, upcoming);
}

template <class C> void blend(const Tile & tile, Upcoming & upcoming) {
    if (worth_widening<C>(tile.count)) {
        set_pace<C>(upcoming, 4 + passes(tile.count));
        widen<C>(tile, upcoming);
        blend_from<F32Cells, WIDE>(0, [&](int at) { return float_rows(tile.widened + at, tile.size); }, tile, upcoming);
    } else {
        set_pace<C>(upcoming, 4 * passes(tile.count));
        const auto rows = [&](int at) { return stored_rows(tile.cells, tile.offset + at / C::SIZE * C::BYTES); };
        blend_from<C, WIDE>(0, rows, tile, upcoming);
    }
}
