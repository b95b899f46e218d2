// Compiled into libllama by binding.cmake. llama.cpp gives its account of memory as a std::map, which only C++ can read.
#include "llama-ext.h"

// As `Usage` in edge_smcsd/llama/devices/breakdown.py.
struct Usage {
    ggml_backend_buffer_type_t buffer_type;
    size_t weights;
    size_t caches;
    size_t scratch;
};

// Writes as many as there is room for, and returns how many there are.
extern "C" LLAMA_API size_t edge_smcsd_memory_breakdown(const llama_context *context, Usage *usages, size_t room) {
    size_t count = 0;
    for (const auto &[buffer_type, bytes] : llama_get_memory_breakdown(context)) {
        if (count < room) {
            usages[count] = {buffer_type, bytes.model, bytes.context, bytes.compute};
        }
        count++;
    }
    return count;
}
