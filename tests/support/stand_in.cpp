// Makes a sound llama.cpp fail as an unsound one does. stand_in.py says how it is loaded.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "interface.h"

namespace {

BufferType amx, * plain;
int64_t fatal_width;

struct Fault final : Operation {
    bool scratch_size(int, const Tensor *, size_t &) override { return false; }
    bool compute(Worker *, Tensor *) override { return *static_cast<volatile bool *>(nullptr); }
} fault;

// Like the AMX buffer of a build by GCC 12: it takes quantized matrices, and faults on their first batch of several rows.
struct Unsound final : Provider {
    bool supports(void *, const Tensor * result) override {
        if (result->operation != MATRIX_PRODUCT) return false;
        const Tensor * weights = result->source[0];
        return weights->buffer && weights->buffer->type == &amx && weights->type > TYPE_F16;
    }
    Operation * operation(const Tensor * result) override {
        if (result->operation != MATRIX_PRODUCT) return nullptr;
        if (result->source[0]->shape[0] == fatal_width) return &fault;
        return supports(nullptr, result) && result->source[1]->shape[1] > 1 ? &fault : nullptr;
    }
} unsound;

Buffer * allocate(BufferType *, size_t size) {
    Buffer * buffer = plain->allocate(plain, size);
    buffer->type = &amx;
    return buffer;
}

}  // namespace

// Every product of matrices that are `width` wide faults too, whichever of llama.cpp's buffers holds them.
extern "C" void install(std::vector<BufferType *> * special, BufferType * plain_type, void * device, int64_t width) {
    plain = plain_type;
    fatal_width = width;
    amx.name = [](BufferType *) { return "AMX"; };
    amx.allocate = allocate;
    amx.alignment = plain->alignment;
    amx.device = device;
    amx.provider = &unsound;
    // It takes the place of the real one, on a CPU that has that.
    const auto is_amx = [](BufferType * type) { return std::string_view(type->name(type)) == "AMX"; };
    special->erase(std::remove_if(special->begin(), special->end(), is_amx), special->end());
    special->insert(special->begin(), &amx);
}
