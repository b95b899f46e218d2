// Many rows in vector registers. A strip is unpacked once for all its groups of rows, which then meet bytes and floats that
// are ready to use. The arithmetic is that of a few rows, to the last bit.
#pragma once
#include "product.h"

// VNNI's groups have twice the rows, so it gains later, and only on the formats that cost most to unpack.
constexpr int LEAST_UNPACKED_ROWS = SEEDED_SUMS ? 32 : 16;
template <class F> constexpr bool UNPACKING_PAYS = F::BITS <= 8 && (!SEEDED_SUMS || F::PARTS > 1);

// A tile holds one part: its words of weights, then its scales, then its minima.
template <int BITS, int SCALES_, bool HAS_MINIMUM_, bool HAS_ZERO>
struct Unpacked : Format<(BITS == 16 ? 16 : 8) + SCALES_ * (1 + HAS_MINIMUM_), 0, 1, BITS, HAS_ZERO> {
    using Base = typename Unpacked::Format;
    static constexpr int SCALES = SCALES_;
    static constexpr bool HAS_MINIMUM = HAS_MINIMUM_, IS_STORED = false;

    static INLINE Words quad(const uint8_t * tile, int, int i) { return Base::word(tile, i); }
    static INLINE Floats scale(const uint8_t * tile, int, int which) { return Floats(Base::word(tile, Base::STEPS + which)); }
    static INLINE Floats minimum(const uint8_t * tile, int, int which) { return scale(tile, 0, SCALES + which); }
};

// Of four signed bytes, the first and third as shorts, and the second and fourth.
template <class Vector, class Signed> INLINE Vector even_bytes(Signed shorts) { return Vector(Signed(shorts << 8) >> 8); }
template <class Vector, class Signed> INLINE Vector odd_bytes(Signed shorts) { return Vector(shorts >> 8); }

// This thread's, kept from one product to the next.
inline Words * room(size_t vectors) {
    struct Vector {
        Words words;
    };
    static thread_local std::vector<Vector> kept;
    kept.resize(std::max(kept.size(), vectors));
    return &kept[0].words;
}

template <class F> class UnpackedProduct {
#ifdef SHORT_PRODUCTS
    // Two signed bytes take more multiplications than two shorts.
    static constexpr bool WIDENS = SIGNED_BYTES && F::BITS == 8;
#else
    static constexpr bool WIDENS = false;
#endif
    using U = Unpacked<WIDENS ? 16 : Dot<F::BITS>::ALIKE_BITS, F::SCALES, F::HAS_MINIMUM, F::ZERO != 0>;
    static constexpr int ROWS = TILES > 1 ? PAIRED_ROWS : MAX_ROWS;

    static void unpack(const uint8_t * tiles, int64_t blocks, Words * to) {
        using Signed = int16_t __attribute__((vector_size(4 * LANES)));
        for (int64_t b = 0; b < blocks; b++, tiles += STRIP * F::BYTES)
#pragma GCC unroll 1
            for (int n = 0; n < F::PARTS * TILES; n++) {
                const uint8_t * tile = tiles + n % TILES * LANES * F::BYTES;
                const int part = n / TILES;
#pragma GCC unroll 8
                for (int i = 0; i < 8; i++) {
                    const Words quad = F::quad(tile, part, i);
                    if constexpr (WIDENS) to[i] = even_bytes<Words>(Signed(quad)), to[8 + i] = odd_bytes<Words>(Signed(quad));
                    else to[i] = quad;
                }
                to += U::STEPS;
                for (int which = 0; which < F::SCALES; which++) *to++ = Words(F::scale(tile, part, which));
                if constexpr (F::HAS_MINIMUM)
                    for (int which = 0; which < F::SCALES; which++) *to++ = Words(F::minimum(tile, part, which));
            }
    }

  public:
    using Input = ::Input<U::STEPS>;
    static constexpr int TOGETHER = 1;

    static int most_rows(int64_t) { return ROWS; }
    static int64_t panel_bytes(int64_t) { return PANEL_BYTES * F::BYTES / (F::PARTS * U::BYTES); }  // they grow when unpacked

    static INLINE void prepare(const float * x, Input & out) {
        if constexpr (WIDENS) {
            using Signed = int16_t __attribute__((vector_size(32)));
            ::Input<8> bytes;
            quantize<F>(x, bytes);
            out.scale = bytes.scale;
            store(out.quads, even_bytes<Signed>(load<Signed>(bytes.quads)));
            store(out.quads + 8, odd_bytes<Signed>(load<Signed>(bytes.quads)));
        } else quantize<F>(x, out);
    }

    void run(const Panel<Input> & panel) const {
        const int64_t parts = panel.strips * panel.parts;
        Words * const unpacked = room(parts * TILES * U::WORDS);
        unpack(panel.weights(panel.first_strip), parts / F::PARTS, unpacked);
        multiply_groups<U, ROWS>(panel, reinterpret_cast<const uint8_t *>(unpacked), panel.following);
    }
};
