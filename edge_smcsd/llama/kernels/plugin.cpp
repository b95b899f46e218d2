// A buffer type for llama.cpp's CPU backend: it takes the matrices that the kernel knows, and runs their products.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>

#include "interface.h"
#include "product.h"

namespace {

constexpr int64_t PREFETCH_BYTES = 8192;    // enough to cover the memory's latency
constexpr int64_t MIN_CLAIM_BYTES = 65536;  // a smaller claim costs more than it evens out
constexpr int64_t PANEL_BYTES = 131072;     // weights that stay in the L2 cache while all rows pass over them
constexpr size_t COUNTER_BYTES = 64;        // the work counter has a cache line of its own

BufferType buffer_type;
bool accepting, release_sources;

template <class Visit> bool with_format(int type, Visit visit) {
    switch (type) {
        case TYPE_Q4_0: return visit(Q4_0{}), true;
        case TYPE_Q5_0: return visit(Q5_0{}), true;
        case TYPE_Q8_0: return visit(Q8_0{}), true;
        case TYPE_Q4_K: return visit(Q4_K{}), true;
        case TYPE_Q5_K: return visit(Q5_K{}), true;
        case TYPE_Q6_K: return visit(Q6_K{}), true;
        default: return false;
    }
}

int64_t rows_of(const Tensor * x) { return x->shape[1] * x->shape[2] * x->shape[3]; }

const float * row_of(const Tensor * x, int64_t row) {
    const int64_t plane = row / x->shape[1];
    return reinterpret_cast<const float *>(x->data + row % x->shape[1] * x->stride[1] +
                                           plane % x->shape[2] * x->stride[2] + plane / x->shape[2] * x->stride[3]);
}

template <class F> void multiply(const Worker & worker, Tensor * result) {
    static constexpr auto kernels = strips_by_rows<F>(std::make_integer_sequence<int, MAX_ROWS>());
    const Tensor * w = result->source[0], * x = result->source[1];
    const int64_t parts = w->shape[0] / 32, blocks = parts / F::PARTS, outputs = w->shape[1], strips = outputs / LANES;
    const int64_t rows = rows_of(x), groups = (rows + MAX_ROWS - 1) / MAX_ROWS, strip_bytes = blocks * LANES * F::BYTES;
    auto & claimed = *reinterpret_cast<std::atomic<int64_t> *>(worker.scratch);
    auto * inputs = reinterpret_cast<Input *>(worker.scratch + COUNTER_BYTES);
    const auto first_row = [&](int64_t group) { return rows * group / groups; };

    // Claims shrink as the work runs out, so a slow core holds the others up for one small claim at most.
    const int64_t least = std::max<int64_t>(1, MIN_CLAIM_BYTES / strip_bytes / groups);
    const auto claim_size = [&](int64_t from) { return std::max(least, (strips - from) / (2 * worker.count)); };
    const int64_t opening = claim_size(0);
    int64_t begin = worker.index * opening, size = opening;
    if (worker.index == 0) claimed.store(worker.count * opening, std::memory_order_relaxed);
    for (int64_t at = 0; at < PREFETCH_BYTES && begin < strips; at += 64) __builtin_prefetch(w->data + begin * strip_bytes + at);

    for (int64_t g = 0; g < groups; g++)
        for (int64_t first = first_row(g), n = first_row(g + 1) - first, r = 0; r < n; r++) {
            const float * row = row_of(x, first + r);
            for (int64_t p = parts * worker.index / worker.count; p < parts * (worker.index + 1) / worker.count; p++)
                quantize<F>(row + 32 * p, inputs[first * parts + p * n + r]);
        }
    ggml_barrier(worker.pool);

    const int64_t panel = groups > 2 ? std::max<int64_t>(1, PANEL_BYTES / strip_bytes) : 1;
    while (begin < strips) {
        for (const int64_t end = std::min(begin + size, strips); begin < end;) {
            const int64_t stop = std::min(begin + panel, end);
            // Several groups take turns to fetch the next panel, so that memory is busy while they compute.
            Ahead later{w->data + (groups > 1 ? stop * strip_bytes : begin * strip_bytes + PREFETCH_BYTES),
                        int((strip_bytes / parts + groups - 1) / groups)};
            for (int64_t g = 0; g < groups; g++)
                for (int64_t first = first_row(g), n = first_row(g + 1) - first, s = begin; s < stop; s++)
                    kernels[n - 1](w->data + s * strip_bytes, blocks, inputs + first * parts,
                                   reinterpret_cast<float *>(result->data) + first * outputs + s * LANES, outputs, later);
            begin = stop;
        }
        size = claim_size(claimed.load(std::memory_order_relaxed));
        begin = claimed.fetch_add(size, std::memory_order_relaxed);
    }
}

struct FewRows final : Provider, Operation {
    bool supports(void *, const Tensor * result) override {
        if (result->operation != MATRIX_PRODUCT) return false;
        const Tensor * w = result->source[0], * x = result->source[1];
        // A weight without data is being offered by a model that loads.
        return w->buffer && w->buffer->type == &buffer_type && (w->data || accepting) &&
               with_format(w->type, [](auto) {}) && w->shape[1] % LANES == 0 && w->shape[2] * w->shape[3] == 1 &&
               x->type == TYPE_F32 && x->stride[0] == sizeof(float);
    }
    Operation * operation(const Tensor * result) override { return supports(nullptr, result) ? this : nullptr; }
    bool scratch_size(int, const Tensor * result, size_t & size) override {
        const Tensor * x = result->source[1];
        size = COUNTER_BYTES + x->shape[0] / 32 * rows_of(x) * sizeof(Input);
        return true;
    }
    bool compute(Worker * worker, Tensor * result) override {
        return with_format(result->source[0]->type, [&](auto format) { multiply<decltype(format)>(*worker, result); });
    }
} few_rows;

void advise(const void * from, size_t size, int advice) {
    constexpr uintptr_t PAGE = 4096;
    const uintptr_t begin = (uintptr_t(from) + PAGE - 1) / PAGE * PAGE, end = (uintptr_t(from) + size) / PAGE * PAGE;
    if (begin < end) madvise(reinterpret_cast<void *>(begin), end - begin, advice);
}

// llama.cpp writes each weight of an extra buffer type whole.
void write_weight(Buffer *, Tensor * w, const void * data, size_t, size_t size) {
    with_format(w->type, [&](auto format) {
        using F = decltype(format);
        repack<F>(static_cast<const uint8_t *>(data), w->data, w->shape[1], w->shape[0] / 32 / F::PARTS);
    });
    if (release_sources) advise(data, size, MADV_DONTNEED);
}

Buffer * allocate(BufferType *, size_t size) {
    Buffer * buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
    if (!buffer) return nullptr;
    advise(buffer->base(buffer), size, MADV_HUGEPAGE);
    buffer->type = &buffer_type;
    buffer->write = write_weight;
    buffer->read = buffer->write_2d = buffer->read_2d = buffer->copy = nullptr;
    buffer->write_many = buffer->read_many = buffer->copy_many = nullptr;
    return buffer;
}

// llama.cpp lists its buffer types from a copy that it makes once, so answer in its place: a model may have loaded
// before the kernels were asked for.
std::vector<BufferType *> offered;
void * (*find_in_cpu_registry)(Registry *, const char *);

BufferType ** list_offered(void *) { return offered.data(); }

void * find(Registry * registry, const char * function) {
    if (!strcmp(function, "ggml_backend_dev_get_extra_bufts")) return reinterpret_cast<void *>(list_offered);
    return find_in_cpu_registry(registry, function);
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT BufferType * few_rows_install() {
    buffer_type.name = [](BufferType *) { return "CPU_FEW_ROWS"; };
    buffer_type.allocate = allocate;
    buffer_type.alignment = [](BufferType *) -> size_t { return 64; };
    buffer_type.device = ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0);
    buffer_type.provider = &few_rows;
    auto & types = ggml_backend_cpu_get_extra_buffer_types();
    types.insert(types.begin(), &buffer_type);
    offered = types;
    offered.push_back(nullptr);
    find_in_cpu_registry = std::exchange(ggml_backend_cpu_reg()->find, find);
    return &buffer_type;
}

// Whether models that load from now on use the kernels, and whether a weight's source pages are dropped once it is
// repacked. Those are the model file's mapping, which would otherwise stay resident as a second copy.
EXPORT void few_rows_accept(bool accept, bool release) { accepting = accept, release_sources = release; }
