// The vector layer for NEON with dot products, with and without i8mm. vector.h includes it.
#pragma once
#if defined(__ARM_FEATURE_MATMUL_INT8)
constexpr int PAIRED_ROWS = 4;  // rows go two at a time
#else
constexpr int PAIRED_ROWS = 5;
#endif
constexpr int TILES = 2, MAX_ROWS = 8, MAX_QUERIES = 6;
constexpr bool SIGNED_BYTES = true, SEEDED_SUMS = false;

INLINE Ints splat(int32_t x) { return Ints(vdupq_n_s32(x)); }
INLINE Floats splat(float x) { return Floats(vdupq_n_f32(x)); }
INLINE Floats from_halves(const void * from) { return Floats(vcvt_f32_f16(vreinterpret_f16_u16(load<uint16x4_t>(from)))); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
INLINE Floats larger(Floats a, Floats b) { return Floats(vmaxq_f32(float32x4_t(a), float32x4_t(b))); }
INLINE Floats splat_half(const void * from) {
    return Floats(vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(load<uint16_t>(from)))));
}

INLINE Ints from_bytes(const void * from) {
    return Ints(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(load<int32_t>(from)))))));
}
INLINE Words look_up(const int8_t * table, Words codes) { return Words(vqtbl1q_s8(vld1q_s8(table), uint8x16_t(codes))); }
INLINE uint32_t equal_lanes(Ints a, Ints b) { return vaddvq_u32(uint32x4_t((a == b) & Ints{1, 2, 4, 8})); }
INLINE bool any_above(Floats a, Floats b) { return vmaxvq_u32(uint32x4_t(a > b)); }

INLINE void store_totals(float * to, const Floats (&x)[4]) {
    store(to, vpaddq_f32(vpaddq_f32(float32x4_t(x[0]), float32x4_t(x[1])), vpaddq_f32(float32x4_t(x[2]), float32x4_t(x[3]))));
}

INLINE void transpose_4x4(const float * from, int from_stride, float * to, int to_stride) {
    const float32x4x2_t even = vzipq_f32(vld1q_f32(from), vld1q_f32(from + 2 * from_stride));
    const float32x4x2_t odd = vzipq_f32(vld1q_f32(from + from_stride), vld1q_f32(from + 3 * from_stride));
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++, to += 2 * to_stride)
        store(to, vzip1q_f32(even.val[half], odd.val[half])), store(to + to_stride, vzip2q_f32(even.val[half], odd.val[half]));
}

INLINE float round_to_bytes(const float * x, int32_t (&quads)[8], int32_t (&sums)[2]) {
    float32x4_t peak = vdupq_n_f32(0);
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) peak = vmaxq_f32(peak, vabsq_f32(vld1q_f32(x + 4 * i)));
    const float largest = vmaxvq_f32(peak), factor = to_bytes(largest);
    const auto rounded = [&](int i) { return vmovn_s32(vcvtnq_s32_f32(vmulq_n_f32(vld1q_f32(x + 4 * i), factor))); };
    const auto eight = [&](int i) { return vmovn_s16(vcombine_s16(rounded(i), rounded(i + 1))); };
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++) {
        const int8x16_t bytes = vcombine_s8(eight(4 * half), eight(4 * half + 2));
        store(quads + 4 * half, bytes), sums[half] = vaddlvq_s8(bytes);
    }
    return largest;
}

template <int BITS> struct Dot {
    static constexpr int ALIKE_BITS = 8;
    int32x4_t sum;
    INLINE void start(int32_t) { sum = vdupq_n_s32(0); }
    // One load serves four steps. The lane must be a literal.
    INLINE void add(Words weights, const int32_t * quads, int step) {
        const int8x16_t w = int8x16_t(weights), x = load<int8x16_t>(quads + step / 4 * 4);
        sum = step % 4 == 0   ? vdotq_laneq_s32(sum, w, x, 0)
              : step % 4 == 1 ? vdotq_laneq_s32(sum, w, x, 1)
              : step % 4 == 2 ? vdotq_laneq_s32(sum, w, x, 2)
                              : vdotq_laneq_s32(sum, w, x, 3);
    }
    INLINE Ints total() const { return Ints(sum); }

#if defined(__ARM_FEATURE_MATMUL_INT8)
    // Two steps of two rows. An instruction takes two outputs of both rows, so the sums lie across the rows until the end.
    static constexpr bool TWO_ROWS = true;
    INLINE void add_with(Dot & other, Words first, Words second, const int32_t * own, const int32_t * others, bool end) {
        const int8x16_t x = vcombine_s8(load<int8x8_t>(own), load<int8x8_t>(others));
        const int32x4_t low = vmmlaq_s32(sum, x, int8x16_t(vzip1q_u32(uint32x4_t(first), uint32x4_t(second))));
        const int32x4_t high = vmmlaq_s32(other.sum, x, int8x16_t(vzip2q_u32(uint32x4_t(first), uint32x4_t(second))));
        sum = end ? int32x4_t(vzip1q_s64(int64x2_t(low), int64x2_t(high))) : low;
        other.sum = end ? int32x4_t(vzip2q_s64(int64x2_t(low), int64x2_t(high))) : high;
    }
#else
    static constexpr bool TWO_ROWS = false;
#endif
};
