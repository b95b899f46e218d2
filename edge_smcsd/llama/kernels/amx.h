// Intel's matrix registers: eight of them, each 16 rows of 64 bytes. Only assembly can name one by a template's argument.
#pragma once
#include "system.h"
#include "vector.h"

constexpr int MATRIX_ROWS = 16;
constexpr int64_t MATRIX_ROW_BYTES = 64;

// Gives this thread's registers their full size for a while. llama.cpp shapes them once, and counts on that afterwards.
class WholeMatrices {
    struct alignas(64) Shapes {
        uint8_t palette, reserved[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } before;

  public:
    WholeMatrices() {
        static constexpr Shapes WHOLE{1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
        asm volatile("sttilecfg %0" : "=m"(before));
        asm volatile("ldtilecfg %0" : : "m"(WHOLE));
    }
    ~WholeMatrices() { asm volatile("ldtilecfg %0" : : "m"(before)); }
};

template <int M> INLINE void zero_matrix() { asm volatile("tilezero %%tmm%c0" : : "i"(M)); }

template <int M> INLINE void load_matrix(const void * from) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(MATRIX_ROW_BYTES), "i"(M) : "memory");
}

// For what will not be needed again before it has left the L1 cache.
template <int M> INLINE void stream_matrix(const void * from) {
    asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(MATRIX_ROW_BYTES), "i"(M) : "memory");
}

template <int M> INLINE void store_matrix(void * to) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(MATRIX_ROW_BYTES), "i"(M) : "memory");
}

// SUM[16][16 floats] += LEFT[16][32] × RIGHT[16 pairs][16][2], both in bfloat16.
template <int SUM, int LEFT, int RIGHT> INLINE void multiply_matrices() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUM), "i"(LEFT), "i"(RIGHT));
}

INLINE Words to_bfloats(Floats first, Floats second) { return Words(_mm512_cvtne2ps_pbh(second, first)); }
