// Which cells each row of a batch attends to. Rows that see mostly the same cells form a group, which reads them once.
//
// llama.cpp says this with a mask and a list of cells for each slice of the batch, and its slices follow sequence ids.
// So it may list a shared prefix once for each particle, or merge unrelated conversations. Groups do neither.
#pragma once
#include <algorithm>
#include <cmath>

#include "interface.h"
#include "vector.h"

struct Group {
    int first, rows;             // of the batch, counted through its slices
    std::vector<int32_t> cells;  // those that any of the rows sees, in order
    int words;                   // to a row of `sees`
    std::vector<uint64_t> sees;  // [rows][words]: a bit for each of `cells`

    // The bits from this index into `cells` up to the next multiple of 64.
    uint64_t seen_by(int row, int from) const { return sees[size_t(row) * words + from / 64] >> from % 64; }
};

// Set up to 64 bits, from bit `at` on. The array has a spare word.
INLINE void put_bits(uint64_t * words, size_t at, uint64_t bits) {
    words[at / 64] |= bits << at % 64;
    words[at / 64 + 1] |= bits >> 1 >> (63 - at % 64);
}

// `cells` maps the mask's columns to cells, with -1 for none; without it they are the same.
inline void mark_visible(const uint8_t * mask, const int32_t * cells, int columns, uint64_t * visible) {
    constexpr uint32_t ALL = (1u << LANES) - 1;
    for (int column = 0; column < columns; column += LANES) {
        const uint32_t shown = ALL ^ equal_lanes(Ints(from_halves(mask + 2 * column)), Ints(splat(-INFINITY)));
        if (!shown) continue;
        const int32_t first = cells ? cells[column] : column;
        if (!cells || (first >= 0 && equal_lanes(load<Ints>(cells + column), lane_numbers() + first) == ALL))
            put_bits(visible, first, shown);
        else
            for (uint32_t rest = shown; rest; rest &= rest - 1)
                if (const int32_t cell = cells[column + __builtin_ctz(rest)]; cell >= 0) put_bits(visible, cell, 1);
    }
}

// `visible` is [rows][words] over all cells, and `any` is the union of its rows.
inline Group compacted(int first, int rows, const uint64_t * visible, const std::vector<uint64_t> & any) {
    int count = 0;
    for (uint64_t word : any) count += __builtin_popcountll(word);
    Group group{first, rows, std::vector<int32_t>(count), count / 64 + 2, {}};
    group.sees.resize(size_t(rows) * group.words);
    for (size_t w = 0, at = 0; w < any.size(); at += __builtin_popcountll(any[w++])) {
        if (!any[w]) continue;
        int32_t * cell = &group.cells[at];
        for (uint64_t rest = any[w]; rest; rest &= rest - 1) *cell++ = 64 * w + __builtin_ctzll(rest);
        for (int r = 0; r < rows; r++) {
            uint64_t bits = visible[r * any.size() + w];
            if (~any[w]) {  // close the gaps
                uint64_t packed = 0;
                for (; bits; bits &= bits - 1) packed |= 1ull << __builtin_popcountll(any[w] & ((bits & -bits) - 1));
                bits = packed;
            }
            put_bits(&group.sees[size_t(r) * group.words], at, bits);
        }
    }
    return group;
}

inline std::vector<Group> group_rows(const Tensor * mask, const Tensor * lists, int64_t cells, int most_rows) {
    const int per_slice = mask->shape[1], rows = per_slice * mask->shape[3];
    const size_t words = cells / 64 + 2;
    std::vector<uint64_t> visible(rows * words), any(words);
    std::vector<Group> groups;
    int first = 0;
    for (int row = 0; row < rows; row++) {
        uint64_t * own = &visible[row * words];
        const int slice = row / per_slice;
        mark_visible(mask->data + row % per_slice * mask->stride[1] + slice * mask->stride[3],
                     lists ? reinterpret_cast<const int32_t *>(lists->data + slice * lists->stride[1]) : nullptr,
                     mask->shape[0], own);
        int64_t both = 0, either = 0;
        for (size_t w = 0; w < words; w++)
            both += __builtin_popcountll(any[w] & own[w]), either += __builtin_popcountll(any[w] | own[w]);
        if (row > first && (2 * both < either || row - first == most_rows)) {
            groups.push_back(compacted(first, row - first, &visible[first * words], any));
            std::fill(any.begin(), any.end(), 0), first = row;
        }
        for (size_t w = 0; w < words; w++) any[w] |= own[w];
    }
    groups.push_back(compacted(first, rows - first, &visible[first * words], any));
    return groups;
}
