// Attention's two products on one tile of cells and one KV head: queries × keys, and weights × values.
// A query's arithmetic is the same however many others go with it, unless the keys are transposed, as for a prompt.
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
    static INLINE Floats read(const uint8_t * block, int i) {
        return floats(from_bytes(block + 2 + i * LANES)) * splat_half(block);
    }
};

struct Q4Cells {
    static constexpr int SIZE = 32, BYTES = 18;
    static INLINE Floats read(const uint8_t * block, int i) {
        return floats((from_bytes(block + 2 + i * LANES % 16) >> i * LANES / 16 * 4 & 15) - 8) * splat_half(block);
    }
};

// For vectors so short that WIDE of them are half a block.
template <class C> struct SecondHalf : C {
    static INLINE Floats read(const uint8_t * block, int i) { return C::read(block, i + C::SIZE / LANES / 2); }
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

// The largest blocks leave no register to spare. Quantized cells would lose more by reading their scales again.
template <class C, int Q> constexpr bool IS_SETTLED = Q == MAX_QUERIES && C::SIZE == LANES;

// Dot products of Q queries with four keys at a time.
template <class C, int Q> void dots(const Tile & tile, Query * const * queries, Upcoming & later) {
    Upcoming upcoming = later;
    const int size = tile.size;
    const float * query[Q];
#pragma GCC unroll 8
    for (int q = 0; q < Q; q++) query[q] = queries[q]->sum() + tile.query_at;
    for (int cell = 0; cell < TILE; cell += 4) {
        const uint8_t * keys[4];
#pragma GCC unroll 4
        for (int c = 0; c < 4; c++) keys[c] = tile.cells[cell + c] + tile.offset;
        Floats sum[Q][4] = {};
        for (int64_t at = 0, byte = 0; at < size; at += C::SIZE, byte += C::BYTES)
#pragma GCC unroll 8
            for (int i = 0; i < C::SIZE / LANES; i++) {
                upcoming.step();
                Floats numbers[Q];
#pragma GCC unroll 8
                for (int q = 0; q < Q; q++) numbers[q] = load<Floats>(query[q] + at + i * LANES);
#pragma GCC unroll 4
                for (int c = 0; c < 4; c++) {
                    const Floats k = C::read(keys[c] + byte, i);
#pragma GCC unroll 8
                    for (int q = 0; q < Q; q++) {
                        sum[q][c] = multiply_add(numbers[q], k, sum[q][c]);
                        if constexpr (IS_SETTLED<C, Q>) settle(sum[q][c]);
                    }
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
    float * own[Q], * out[Q];
    Floats sum[Q][W];
#pragma GCC unroll 8
    for (int q = 0; q < Q; q++) {
        own[q] = queries[q]->sum() + left_at, out[q] = queries[q]->sum() + out_at;
#pragma GCC unroll 4
        for (int w = 0; w < W; w++) sum[q][w] = ADD ? load<Floats>(out[q] + w * LANES) : Floats{};
    }
    if (n <= 0) __builtin_unreachable();
#pragma GCC unroll 1  // unrolled, GCC shuffles the sums about and spills some
    for (int64_t j = 0; j < n; j++) {
        upcoming.step();
        const uint8_t * row = right(j);
        asm("" : "+r"(row));  // or each vector's offset takes a register
        Floats left[Q];
#pragma GCC unroll 8
        for (int q = 0; q < Q; q++) left[q] = splat(own[q][j]);
#pragma GCC unroll 4
        for (int w = 0; w < W; w++) {
            const Floats x = vector_of<C>(row, w);
#pragma GCC unroll 8
            for (int q = 0; q < Q; q++) {
                sum[q][w] = multiply_add(left[q], x, sum[q][w]);
                if constexpr (IS_SETTLED<C, Q>) settle(sum[q][w]);
            }
        }
    }
#pragma GCC unroll 8
    for (int q = 0; q < Q; q++)
#pragma GCC unroll 4
        for (int w = 0; w < W; w++) store(out[q] + w * LANES, sum[q][w]);
    later = upcoming;
}

constexpr int WEIGHTS_AT = -int(sizeof(Query) / sizeof(float));  // from a query's sum

// Spread the fetching over the passes that the tile will get.
template <class C> INLINE void set_pace(Upcoming & upcoming, const Tile & tile) {
    const int passes = (tile.count + MAX_QUERIES - 1) / MAX_QUERIES;
    upcoming.pace = (TILE * C::BYTES / C::SIZE + passes - 1) / passes;
}

// The same tile, as floats in `widened`.
template <class C> struct Widened : Tile {
    const uint8_t * rows[TILE];

    explicit Widened(const Tile & stored) : Tile(stored) {
        float * to = widened;
        for (int cell = 0, numbers = size; cell < TILE; cell++) {
            const uint8_t * block = stored.cells[cell] + stored.offset;
            rows[cell] = reinterpret_cast<uint8_t *>(to);
            for (int at = 0; at < numbers; at += C::SIZE, block += C::BYTES)
#pragma GCC unroll 8
                for (int i = 0; i < C::SIZE / LANES; i++, to += LANES) store(to, C::read(block, i));
        }
        cells = rows, offset = 0;
    }
};

template <class C> void score_directly(const Tile & tile, Upcoming & upcoming) {
    in_blocks(tile.queries, tile.count, [&](auto count, Query * const * queries) {
        dots<C, count>(tile, queries, upcoming);
    });
}

// The head's numbers from `at` on, W vectors at a time and then fewer.
template <class C, int W = WIDE> void blend_directly(const Tile & tile, Upcoming & upcoming, int at = 0) {
    for (; at + W * LANES <= tile.size; at += W * LANES) {
        const size_t offset = tile.offset + at / C::SIZE * C::BYTES;
        const auto row = [cells = tile.cells, offset](int64_t cell) { return cells[cell] + offset; };
        in_blocks(tile.queries, tile.count, [&](auto count, Query * const * queries) {
            if constexpr (W * LANES < C::SIZE)
                if (at % C::SIZE) return product<SecondHalf<C>, count, W, true>(queries, WEIGHTS_AT, TILE, row, at, upcoming);
            product<C, count, W, true>(queries, WEIGHTS_AT, TILE, row, at, upcoming);
        });
    }
    if constexpr (W * LANES > std::max(16, C::SIZE))
        if (at < tile.size) blend_directly<C, W / 2>(tile, upcoming, at);
}

// With the keys transposed a lane is a cell, and nothing is summed across lanes.
inline void score_transposed(const Tile & tile, Upcoming & upcoming) {
    const int size = tile.size;
    float * const widened = tile.widened, * const transposed = widened + TILE * size;
    for (int cell = 0; cell < TILE; cell += 4)
        for (int i = 0; i < size; i += 4)
            transpose_4x4(widened + cell * size + i, size, transposed + i * TILE + cell, TILE);
    const auto row = [=](int64_t i) { return reinterpret_cast<const uint8_t *>(transposed + i * TILE); };
    in_blocks(tile.queries, tile.count, [&](auto count, Query * const * queries) {
        product<F32Cells, count, WIDE, false>(queries, tile.query_at, size, row, WEIGHTS_AT, upcoming);
    });
}

// Converting the cells again in each pass is faster than storing them as floats, up to about this many queries.
template <class C> constexpr int DIRECT_QUERIES = (std::is_same_v<C, F16Cells> ? 16 : 3) * MAX_QUERIES;

template <class C> void score(const Tile & tile, Upcoming & upcoming, bool transposing) {
    set_pace<C>(upcoming, tile);
    if (tile.count <= DIRECT_QUERIES<C>) score_directly<C>(tile, upcoming);
    else (transposing ? score_transposed : score_directly<F32Cells>)(Widened<C>(tile), upcoming);
}

template <class C> void blend(const Tile & tile, Upcoming & upcoming) {
    set_pace<C>(upcoming, tile);
    if (tile.count <= DIRECT_QUERIES<C>) blend_directly<C>(tile, upcoming);
    else blend_directly<F32Cells>(Widened<C>(tile), upcoming);
}
