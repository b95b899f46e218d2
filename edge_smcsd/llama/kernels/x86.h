// The vector layer for AVX-512 and AVX2, each with and without VNNI. vector.h includes it.
#pragma once
#if defined(__AVX512BW__)
constexpr int MAX_ROWS = 12, PAIRED_ROWS = 5, MAX_QUERIES = 6;
#define VECTOR(name) _mm512_##name
using Native = __m512i;
using Halves = __m256i;
#else
constexpr int MAX_ROWS = 8, PAIRED_ROWS = 5, MAX_QUERIES = 3;
#define VECTOR(name) _mm256_##name
using Native = __m256i;
using Halves = __m128i;
#endif

INLINE Ints splat(int32_t x) { return Ints(VECTOR(set1_epi32)(x)); }
INLINE Floats splat(float x) { return VECTOR(set1_ps)(x); }
INLINE Floats from_halves(const void * from) { return VECTOR(cvtph_ps)(load<Halves>(from)); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return VECTOR(fmadd_ps)(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return VECTOR(max_ps)(a, b); }
INLINE Floats splat_half(const void * from) { return VECTOR(cvtph_ps)(Halves(Shorts{} + load<uint16_t>(from))); }

// signed_as negates the bytes of x where those of w are negative.
#if defined(__AVX512BW__)
INLINE Ints from_bytes(const void * from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
INLINE Words look_up(const int8_t * table, Words codes) {
    return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), Native(codes)));
}
INLINE uint32_t equal_lanes(Ints a, Ints b) { return _mm512_cmpeq_epi32_mask(Native(a), Native(b)); }
INLINE bool any_above(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
INLINE Native signed_as(Native x, Native w) { return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), Native{}, x); }
INLINE __m256 folded(Floats x) {
    return _mm512_castps512_ps256(x) + _mm256_castpd_ps(_mm512_extractf64x4_pd(_mm512_castps_pd(x), 1));
}
#else
INLINE Ints from_bytes(const void * from) { return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)))); }
INLINE Words look_up(const int8_t * table, Words codes) {
    return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), Native(codes)));
}
INLINE uint32_t equal_lanes(Ints a, Ints b) { return _mm256_movemask_ps(Floats(a == b)); }
INLINE bool any_above(Floats a, Floats b) { return _mm256_movemask_ps(Floats(a > b)); }
INLINE Native signed_as(Native x, Native w) { return _mm256_sign_epi8(x, w); }
INLINE __m256 folded(Floats x) { return x; }
#endif

INLINE void store_totals(float * to, const Floats (&x)[4]) {
    const Floats ab = VECTOR(shuffle_ps)(x[0], x[1], 0x44) + VECTOR(shuffle_ps)(x[0], x[1], 0xee);
    const Floats cd = VECTOR(shuffle_ps)(x[2], x[3], 0x44) + VECTOR(shuffle_ps)(x[2], x[3], 0xee);
    const __m256 all = folded(VECTOR(shuffle_ps)(ab, cd, 0x88) + VECTOR(shuffle_ps)(ab, cd, 0xdd));
    store(to, _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1));
}

INLINE void transpose_4x4(const float * from, int from_stride, float * to, int to_stride) {
    __m128 a = load<__m128>(from), b = load<__m128>(from + from_stride);
    __m128 c = load<__m128>(from + 2 * from_stride), d = load<__m128>(from + 3 * from_stride);
    _MM_TRANSPOSE4_PS(a, b, c, d);
    store(to, a), store(to + to_stride, b), store(to + 2 * to_stride, c), store(to + 3 * to_stride, d);
}

INLINE int32_t sum_of(__m256i v) {
    __m128i s = _mm_add_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
    s = _mm_add_epi32(s, _mm_shuffle_epi32(s, 0x4e));
    return _mm_cvtsi128_si32(_mm_add_epi32(s, _mm_shuffle_epi32(s, 0xb1)));
}

INLINE float round_to_bytes(const float * x, int32_t (&quads)[8], int32_t (&sums)[2]) {
    __m256 v[4], peak = _mm256_setzero_ps();
    for (int i = 0; i < 4; i++) {
        v[i] = _mm256_loadu_ps(x + 8 * i);
        peak = _mm256_max_ps(peak, _mm256_andnot_ps(_mm256_set1_ps(-0.f), v[i]));
    }
    peak = _mm256_max_ps(peak, _mm256_permute2f128_ps(peak, peak, 1));
    peak = _mm256_max_ps(peak, _mm256_permute_ps(peak, 0x4e));
    const float largest = _mm256_cvtss_f32(_mm256_max_ps(peak, _mm256_permute_ps(peak, 0xb1)));
    __m256i n[4];
    for (int i = 0; i < 4; i++) n[i] = _mm256_cvtps_epi32(v[i] * to_bytes(largest));
    const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(n[0], n[1]), _mm256_packs_epi32(n[2], n[3]));
    store(quads, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    sums[0] = sum_of(_mm256_add_epi32(n[0], n[1])), sums[1] = sum_of(_mm256_add_epi32(n[2], n[3]));
    return largest;
}

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool SIGNED_BYTES = false, SEEDED_SUMS = true;
constexpr int TILES = 1;

template <int BITS> struct Dot {
    static constexpr int ALIKE_BITS = 8;
    static constexpr bool TWO_ROWS = false;
    Ints sum;
    INLINE void start(int32_t from) { sum = splat(from); }
    INLINE void add(Words weights, const int32_t * quads, int step) {
#if defined(__AVX512VNNI__)
        // Given the intrinsic, GCC broadcasts by an instruction of its own, and copies the sums between registers.
        asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(weights), "m"(quads[step]));
#else
        sum = Ints(_mm256_dpbusd_avx_epi32(Native(sum), Native(weights), Native(splat(quads[step]))));
#endif
    }
    INLINE Ints total() const { return sum; }
};
#else
// Without VNNI, pairs are summed in 16 bits, which an unsigned 8-bit weight would saturate: those stay signed.
constexpr bool SIGNED_BYTES = true, SEEDED_SUMS = false;
constexpr int TILES = 16 / LANES;  // they share each broadcast of the inputs

template <int BITS> struct Dot {
    static constexpr int DEPTH = BITS == 8 ? 1 : BITS < 4 ? 4 : 128 >> BITS;  // steps that 16 bits hold, within a scale
    static constexpr int ALIKE_BITS = BITS;
    static constexpr bool TWO_ROWS = false;
    Native pairs;
    Ints sum;
    INLINE void start(int32_t) { sum = Ints{}; }
    INLINE void add(Words weights, const int32_t * quads, int step) {
        const Native w = Native(weights), x = Native(splat(quads[step]));
        const Native products =
            BITS == 8 ? VECTOR(maddubs_epi16)(VECTOR(abs_epi8)(w), signed_as(x, w)) : VECTOR(maddubs_epi16)(w, x);
        pairs = step % DEPTH ? VECTOR(add_epi16)(pairs, products) : products;
        if (step % DEPTH == DEPTH - 1) sum += Ints(VECTOR(madd_epi16)(pairs, VECTOR(set1_epi16)(1)));
        // Without this GCC reorders the additions, computes every product first, and spills them all.
        if (DEPTH > 1) asm("" : "+v"(pairs));
        else asm("" : "+v"(sum));
    }
    INLINE Ints total() const { return sum; }
};
#endif

// For weights of 16 bits, which go two to a lane. 32 products with inputs of 12 bits just fit a sum.
#define SHORT_PRODUCTS
constexpr int LARGEST_SHORT_INPUT = 2047;

INLINE Shorts rounded_to_shorts(Floats x) { return __builtin_convertvector(Ints(VECTOR(cvtps_epi32)(x)), Shorts); }

INLINE float largest_magnitude(const Floats (&x)[32 / LANES]) {
    Floats peaks{};
    for (const Floats one : x) peaks = larger(peaks, Floats(Words(one) & 0x7fffffffu));
    __m128 peak{};
    for (int i = 0; i < LANES / 4; i++) peak = _mm_max_ps(peak, load<__m128>(reinterpret_cast<char *>(&peaks) + 16 * i));
    peak = _mm_max_ps(peak, _mm_permute_ps(peak, 0x4e));
    return _mm_cvtss_f32(_mm_max_ps(peak, _mm_permute_ps(peak, 0xb1)));
}

// Gives their scale.
INLINE float round_to_shorts(const float * from, int32_t (&pairs)[16]) {
    Floats x[32 / LANES];
    for (int i = 0; i < 32 / LANES; i++) x[i] = load<Floats>(from + LANES * i);
    const float largest = largest_magnitude(x);
    const float factor = largest > 1e-35f ? LARGEST_SHORT_INPUT / largest : 0;
    for (int i = 0; i < 32 / LANES; i++) store(pairs + LANES / 2 * i, rounded_to_shorts(x[i] * factor));
    return largest * (1.f / LARGEST_SHORT_INPUT);
}

template <> struct Dot<16> {
    static constexpr bool TWO_ROWS = false;
    Ints sum;
    INLINE void start(int32_t) {}
    INLINE void add(Words weights, const int32_t * pairs, int step) {
        const Ints products = Ints(VECTOR(madd_epi16)(Native(weights), Native(splat(pairs[step]))));
        sum = step ? sum + products : products;
        asm("" : "+v"(sum));  // or GCC computes every product first, and spills them all
    }
    INLINE Ints total() const { return sum; }
};
