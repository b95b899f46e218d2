// Read before llama.cpp's AMX kernels. The headers of some GCCs, such as 11.3 and 12.2, say that _tile_loadconfig
// reads 8 bytes of its 64. The stores of the tile sizes are then dropped, and the first product faults.
#if defined(__AMX_TILE__) && !defined(__clang__)
#include <immintrin.h>

static inline void load_whole_tile_config(const void * config) {
    __asm__ volatile("" : : "r"(config) : "memory");
    _tile_loadconfig(config);
}

#define _tile_loadconfig load_whole_tile_config
#endif
