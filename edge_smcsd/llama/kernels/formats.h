// How each weight format is read. A tile holds one block of each of LANES outputs, transposed: first the
// blocks' 32-bit words, each as one vector, then their scales. It is as large as its blocks. So one 32-bit lane
// belongs to one output, and no product needs a horizontal sum.
//
// A block is PARTS runs of 32 weights, and a part is 8 quads of 4. A weight is scale * (code - ZERO) - minimum,
// with SCALES scales and minima to a part.
#pragma once
#include <algorithm>
#include <array>

#include "vector.h"

constexpr uint32_t BYTES_OF(uint32_t byte) { return byte * 0x01010101u; }

template <int WORDS_, int HALVES_, int PARTS_, int BITS_, int ZERO_> struct Format {
    static constexpr int WORDS = WORDS_, HALVES = HALVES_, PARTS = PARTS_, BITS = BITS_, ZERO = ZERO_;
    static constexpr int BYTES = 4 * WORDS + 2 * HALVES, SCALES = 1;
    static constexpr int STEPS = BITS == 16 ? 16 : 8;           // words of unpacked weights to a part
    static constexpr bool HAS_EXPONENT = false;                 // a block opens with one byte in place of halves
    static constexpr int WORDS_AT = 2 * HALVES, HALVES_AT = 0;  // offsets in the stored block
    static constexpr bool HAS_MINIMUM = false, IS_STORED = true;
    static constexpr bool SCALE_BRANCHES = false;  // whether `scale` has two ways, by the part
    static constexpr int RUN = 1;  // parts that share their words. Compiled together, their shifts are constants

    static uint32_t rearranged(uint32_t word, int) { return word; }
    static INLINE Words word(const uint8_t * tile, int i) { return load<Words>(tile + 4 * LANES * i); }
    static INLINE Floats half(const uint8_t * tile, int i) { return from_halves(tile + LANES * (4 * WORDS + 2 * i)); }
    static INLINE Words bits(const uint8_t * tile, int i, int shift, uint32_t mask) {
        return (__builtin_constant_p(shift) ? word(tile, i) >> shift : word(tile, i) >> Words(splat(shift))) & mask;
    }
    static INLINE Floats scale(const uint8_t * tile, int, int) { return half(tile, 0); }
};

struct Q4_0 : Format<4, 1, 1, 4, 8> {
    static INLINE Words quad(const uint8_t * tile, int, int i) { return bits(tile, i % 4, i / 4 * 4, BYTES_OF(15)); }
};

struct Q4_1 : Format<4, 2, 1, 4, 0> {
    static constexpr bool HAS_MINIMUM = true;

    static INLINE Words quad(const uint8_t * tile, int part, int i) { return Q4_0::quad(tile, part, i); }
    static INLINE Floats minimum(const uint8_t * tile, int, int) { return -half(tile, 1); }
};

struct Q5_0 : Format<5, 1, 1, 5, 16> {
    // Word 0 holds the fifth bits in weight order; move quad i's to bit i of each byte.
    static uint32_t rearranged(uint32_t word, int i) {
        if (i) return word;
        uint32_t spread = 0;
        for (int quad = 0; quad < 8; quad++) spread |= ((word >> 4 * quad & 15) * 0x204081u & BYTES_OF(1)) << quad;
        return spread;
    }
    static INLINE Words quad(const uint8_t * tile, int, int i) {
        return bits(tile, 1 + i % 4, i / 4 * 4, BYTES_OF(15)) | bits(tile, 0, i, BYTES_OF(1)) << 4;
    }
};

struct Q8_0 : Format<8, 1, 1, 8, SIGNED_BYTES ? 0 : 128> {
    static uint32_t rearranged(uint32_t word, int) { return word ^ BYTES_OF(ZERO); }
    static INLINE Words quad(const uint8_t * tile, int, int i) { return word(tile, i); }
};

// Q4_K and Q5_K start with three words of 6-bit scales and minima.
template <int WORDS, int BITS> struct WithMinima : Format<WORDS, 2, 8, BITS, 0> {
    using Base = Format<WORDS, 2, 8, BITS, 0>;
    static constexpr int RUN = 2;
    static constexpr bool HAS_MINIMUM = true, SCALE_BRANCHES = true;

    static INLINE Floats factor(const uint8_t * tile, int part, int which) {
        const int at = part % 4 * 8;
        const Words code = part < 4 ? Base::bits(tile, which, at, 63)
                                    : Base::bits(tile, 2, at + 4 * which, 15) | Base::bits(tile, which, at + 2, 48);
        return Base::half(tile, which) * floats(Ints(code));
    }
    static INLINE Floats scale(const uint8_t * tile, int part, int) { return factor(tile, part, 0); }
    static INLINE Floats minimum(const uint8_t * tile, int part, int) { return factor(tile, part, 1); }
    static INLINE Words nibbles(const uint8_t * tile, int part, int i) {
        return Base::bits(tile, WORDS - 32 + part / 2 * 8 + i, part % 2 * 4, BYTES_OF(15));
    }
};

struct Q4_K : WithMinima<35, 4> {
    static INLINE Words quad(const uint8_t * tile, int part, int i) { return nibbles(tile, part, i); }
};

struct Q5_K : WithMinima<43, 5> {
    static INLINE Words quad(const uint8_t * tile, int part, int i) {
        return nibbles(tile, part, i) | bits(tile, 3 + i, part, BYTES_OF(1)) << 4;
    }
};

// Q2_K, Q3_K and Q6_K have a scale for every 16 weights, and end with their halves.
template <int WORDS, int HALVES, int BITS, int ZERO> struct FinelyScaled : Format<WORDS, HALVES, 8, BITS, ZERO> {
    static constexpr int SCALES = 2, WORDS_AT = 0, HALVES_AT = 4 * WORDS;

    static INLINE Words two_bits(const uint8_t * tile, int first_word, int part, int i) {
        return FinelyScaled::bits(tile, first_word + part / 4 * 8 + i, part % 4 * 2, BYTES_OF(3));
    }
};

// Four words of scales and minima, a nibble each, come before the codes.
struct Q2_K : FinelyScaled<20, 2, 2, 0> {
    static constexpr bool HAS_MINIMUM = true;

    static INLINE Words quad(const uint8_t * tile, int part, int i) { return two_bits(tile, 4, part, i); }
    static INLINE Floats factor(const uint8_t * tile, int byte, int nibble) {
        return half(tile, nibble) * floats(Ints(bits(tile, byte / 4, byte % 4 * 8 + 4 * nibble, 15)));
    }
    static INLINE Floats scale(const uint8_t * tile, int part, int which) { return factor(tile, 2 * part + which, 0); }
    static INLINE Floats minimum(const uint8_t * tile, int part, int which) { return factor(tile, 2 * part + which, 1); }
};

// Eight words of third bits come first. The scales' low four bits are in words 24 and 25, and their top two in word 26.
struct Q3_K : FinelyScaled<27, 1, 3, 4> {
    static INLINE Words quad(const uint8_t * tile, int part, int i) {
        return two_bits(tile, 8, part, i) | bits(tile, i, part, BYTES_OF(1)) << 2;
    }
    static INLINE Floats scale(const uint8_t * tile, int part, int which) {
        const int n = 2 * part + which, at = n % 4 * 8;
        const Words code = bits(tile, 24 + n / 4 % 2, at + n / 8 * 4, 15) | bits(tile, 26, at + n / 4 * 2, 3) << 4;
        return half(tile, 0) * floats(Ints(code) - 32);
    }
};

struct Q6_K : FinelyScaled<52, 1, 6, 32> {
    static INLINE Words quad(const uint8_t * tile, int part, int i) {
        return bits(tile, part / 4 * 16 + part % 2 * 8 + i, part % 4 / 2 * 4, BYTES_OF(15)) | two_bits(tile, 32, part, i) << 4;
    }
    static INLINE Floats scale(const uint8_t * tile, int part, int which) {
        const int byte = 2 * part + which;
        return half(tile, 0) * floats(Ints(word(tile, 48 + byte / 4) << Words(splat(24 - byte % 4 * 8))) >> 24);
    }
};

// Formats whose nibbles index a table.
template <class F> INLINE Words tabled(const uint8_t * tile, int first_word, int i) {
    static constexpr auto table = [] {
        auto shifted = F::VALUES;
        for (auto & value : shifted) value = int8_t(value + F::ZERO);
        return shifted;
    }();
    return look_up(table.data(), F::bits(tile, first_word + i % 4, i / 4 * 4, BYTES_OF(15)));
}

struct MXFP4 : Format<4, 0, 1, 5, 12> {
    static constexpr std::array<int8_t, 16> VALUES{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    static constexpr int BYTES = 17, WORDS_AT = 1;
    static constexpr bool HAS_EXPONENT = true;

    static INLINE Words quad(const uint8_t * tile, int, int i) { return tabled<MXFP4>(tile, 0, i); }
    // 2^(byte - 128). `repack` has taken 1 off, which makes the byte a float's exponent.
    static INLINE Floats scale(const uint8_t * tile, int, int) {
        return Floats((from_bytes(tile + 4 * WORDS * LANES) & 255) << 23);
    }
};

template <int WORDS, int HALVES, int PARTS> struct NonLinear : Format<WORDS, HALVES, PARTS, 8, Q8_0::ZERO> {
    static constexpr std::array<int8_t, 16> VALUES{-127, -104, -83, -65, -49, -35, -22, -10,
                                                   1, 13, 25, 38, 53, 69, 89, 113};
};

struct IQ4_NL : NonLinear<4, 1, 1> {
    static INLINE Words quad(const uint8_t * tile, int, int i) { return tabled<IQ4_NL>(tile, 0, i); }
};

// Word 0 holds the block's scale and the top two bits of each part's; word 1 holds their low four.
struct IQ4_XS : NonLinear<34, 0, 8> {
    static INLINE Words quad(const uint8_t * tile, int part, int i) { return tabled<IQ4_XS>(tile, 2 + 4 * part, i); }
    static INLINE Floats scale(const uint8_t * tile, int part, int) {
        const Shorts half = __builtin_convertvector(word(tile, 0), Shorts);
        return from_halves(&half) * floats(Ints(bits(tile, 1, 4 * part, 15) | bits(tile, 0, 12 + 2 * part, 48)) - 32);
    }
};

#ifdef SHORT_PRODUCTS
// Halves become integers of 16 bits, whose products take half the time of floats'. A block's scale is a power of two.
// Its exponent replaces the three lowest bits of the first two weights, which lie below the largest one's precision.
struct F16 : Format<16, 0, 1, 16, 0> {
    static constexpr int BIAS = 39;  // the scale is 2^(stored exponent - BIAS)

    static void to_integers(const uint8_t * halves, uint8_t * to) {
        Floats x[32 / LANES];
        for (int i = 0; i < 32 / LANES; i++) x[i] = from_halves(halves + 2 * LANES * i);
        const float largest = largest_magnitude(x);
        // With this it lies between 2^14 and 2^15.
        const int exponent = largest ? std::min(63, int(load<uint32_t>(&largest) >> 23) - 127 - 14 + BIAS) : 0;
        const Floats inverse = Floats(splat((127 + BIAS - exponent) << 23));
        for (int i = 0; i < 32 / LANES; i++) store(to + 2 * LANES * i, rounded_to_shorts(x[i] * inverse));
        store(to, uint32_t((load<uint32_t>(to) & ~0x70007u) | (exponent & 7) | (exponent & 56) << 13));
    }
    static INLINE Words quad(const uint8_t * tile, int, int i) { return word(tile, i); }
    static INLINE Floats scale(const uint8_t * tile, int, int) {
        return Floats(((bits(tile, 0, 0, 7) | bits(tile, 0, 13, 56)) + (127 - BIAS)) << 23);
    }
};
#endif

// A strip holds all the blocks of STRIP outputs, with its tiles side by side.
constexpr int STRIP = TILES * LANES;

template <class F> void repack(const uint8_t * stored, uint8_t * tile, int64_t outputs, int64_t blocks) {
    for (int64_t strip = 0; strip < outputs; strip += STRIP)
        for (int64_t t = 0; t < blocks * TILES; t++, tile += LANES * F::BYTES)
            for (int lane = 0; lane < LANES; lane++) {
                const uint8_t * block = stored + ((strip + t % TILES * LANES + lane) * blocks + t / TILES) * F::BYTES;
                [[maybe_unused]] uint8_t integers[F::BYTES];
                if constexpr (F::BITS == 16) F::to_integers(block, integers), block = integers;
                for (int i = 0; i < F::WORDS; i++) {
                    const uint32_t word = F::rearranged(load<uint32_t>(block + F::WORDS_AT + 4 * i), i);
                    memcpy(tile + 4 * (LANES * i + lane), &word, 4);
                }
                for (int i = 0; i < F::HALVES; i++)
                    memcpy(tile + LANES * (4 * F::WORDS + 2 * i) + 2 * lane, block + F::HALVES_AT + 2 * i, 2);
                if (F::HAS_EXPONENT) tile[LANES * 4 * F::WORDS + lane] = block[0] - (block[0] > 0);
            }
}
