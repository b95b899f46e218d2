// A buffer type for llama.cpp's CPU backend: it takes the matrices that the kernels know, and runs their products
// and their models' attention and recurrence.
#include <atomic>
#include <thread>

#include "attention.h"
#include "full_attention.h"
#include "limits.h"
#include "multiply.h"
#include "recurrence.h"
#include "system.h"

namespace {

BufferType buffer_type;
thread_local bool accepting;  // a model loads on one thread, while others may run
bool release_sources;
int repacking_threads = 1;
int64_t vocabulary, short_list;  // of a draft head, while it runs

template <class Visit> bool with_format(int type, Visit visit) {
    switch (type) {
        case TYPE_Q4_0: return visit(Q4_0{}), true;
        case TYPE_Q4_1: return visit(Q4_1{}), true;
        case TYPE_Q5_0: return visit(Q5_0{}), true;
        case TYPE_Q8_0: return visit(Q8_0{}), true;
        case TYPE_Q2_K: return visit(Q2_K{}), true;
        case TYPE_Q3_K: return visit(Q3_K{}), true;
        case TYPE_Q4_K: return visit(Q4_K{}), true;
        case TYPE_Q5_K: return visit(Q5_K{}), true;
        case TYPE_Q6_K: return visit(Q6_K{}), true;
        case TYPE_IQ4_NL: return visit(IQ4_NL{}), true;
        case TYPE_IQ4_XS: return visit(IQ4_XS{}), true;
        case TYPE_MXFP4: return visit(MXFP4{}), true;
#ifdef SHORT_PRODUCTS
        case TYPE_F16: return visit(F16{}), true;
#endif
        default: return false;
    }
}

enum { PRODUCTS, EXPERT_PRODUCTS, ATTENTIONS, RECURRENCES, KINDS };
std::atomic<int64_t> counts[KINDS];  // how many operations of each kind have run here
uint64_t refused[KINDS];             // a bit for each type of tensor on which the kind failed its check

bool allowed(int kind, const Tensor * stored) { return stored->type < 64 && !(refused[kind] >> stored->type & 1); }

int kind_of_product(const Tensor * result) { return result->operation == EXPERT_PRODUCT ? EXPERT_PRODUCTS : PRODUCTS; }

void count(const Worker * worker, int kind) {
    if (worker->index == 0) counts[kind].fetch_add(1, std::memory_order_relaxed);
}

// Share `i` of `count` of a matrix's strips.
void repack_share(const Tensor * w, const uint8_t * stored, uint8_t * tiles, int64_t i, int64_t count) {
    const int64_t strips = w->shape[1] / STRIP;
    const int64_t first = strips * i / count * STRIP, outputs = strips * (i + 1) / count * STRIP - first;
    with_format(w->type, [&](auto format) {
        using F = decltype(format);
        repack<F>(stored + first * w->stride[1], tiles + first * w->stride[1], outputs, w->shape[0] / 32 / F::PARTS);
    });
}

struct Product : Operation {
    bool scratch_size(int threads, const Tensor * result, size_t & size) override {
        return with_format(result->source[0]->type, [&](auto format) {
            with_method<decltype(format)>(result, [&](auto method) { size = multiply_scratch(method, result, threads); });
        });
    }
    bool compute(Worker * worker, Tensor * result) override { return with_tiles(worker, result, result->source[0]->data); }

    static bool with_tiles(Worker * worker, Tensor * result, const uint8_t * tiles) {
        static thread_local Routing routing;  // kept for its memory
        count(worker, kind_of_product(result));
        const int64_t outputs = result->shape[0] == vocabulary ? short_list : result->shape[0];
        return with_format(result->source[0]->type, [&](auto format) {
            with_method<decltype(format)>(result, [&](auto method) { multiply(method, *worker, result, tiles, routing, outputs); });
        });
    }
} product_operation;

// libmtmd keeps an encoder's weights as they are stored. Beside its many rows, repacking them each time costs little.
struct StoredProduct final : Product {
    static constexpr int LEAST_ROWS = 64;

    bool scratch_size(int threads, const Tensor * result, size_t & size) override {
        Product::scratch_size(threads, result, size);
        return size += 64 + result->source[0]->stride[2], true;
    }
    bool compute(Worker * worker, Tensor * result) override {
        size_t used = 0;
        Product::scratch_size(worker->count, result, used);
        uint8_t * const tiles = worker->scratch + used + 64 - uintptr_t(worker->scratch + used) % 64;
        repack_share(result->source[0], result->source[0]->data, tiles, worker->index, worker->count);
        host.barrier(worker->pool);
        return with_tiles(worker, result, tiles);
    }
} stored_product_operation;

template <class Kind> struct Attend final : Operation {
    bool scratch_size(int threads, const Tensor * result, size_t & size) override {
        return size = Kind(result, threads).scratch_size(), true;
    }
    bool compute(Worker * worker, Tensor * result) override {
        count(worker, ATTENTIONS);
        return Kind(result, worker->count).compute(*worker, Claims(result, *worker)), true;
    }
};

template <class Kind> Operation * attention(const Tensor * result) {
    static Attend<Kind> operation;
    return Kind::supports(result) ? &operation : nullptr;
}

template <class Kind> struct Recur final : Operation {
    bool scratch_size(int, const Tensor *, size_t & size) override { return size = 0, true; }
    bool compute(Worker * worker, Tensor * result) override {
        count(worker, RECURRENCES);
        return Kind::compute(*worker, result), true;
    }
};

// ggml offers us every model's operations. A cache or an encoder that we serve has this as its buffer's `reset`.
void served(Buffer *) {}
bool is_served(const Tensor * cache) { return cache->buffer && cache->buffer->reset == served; }

template <class Kind> Operation * recurrence(const Tensor * result, const Tensor * cache) {
    static Recur<Kind> operation;
    return cache && is_served(cache) && allowed(RECURRENCES, cache) && Kind::supports(result) ? &operation : nullptr;
}

bool can_multiply(const Tensor * result) {
    if (result->operation != MATRIX_PRODUCT && result->operation != EXPERT_PRODUCT) return false;
    const Tensor * w = result->source[0], * x = result->source[1];
    return allowed(kind_of_product(result), w) && with_format(w->type, [](auto) {}) && w->shape[0] % 32 == 0 &&
           w->shape[1] % STRIP == 0 && w->shape[3] == 1 && (w->shape[2] == 1 || result->operation == EXPERT_PRODUCT) &&
           x->type == TYPE_F32 && x->stride[0] == sizeof(float);
}

// With a whole matrix of weights, and no view of a cache or result of another operation.
bool is_encoders_product(const Tensor * result) {
    if (result->operation != MATRIX_PRODUCT) return false;
    const Tensor * w = result->source[0];
    const bool is_weight = w->operation == NO_OPERATION && !w->view_of;
    return is_served(w) && is_weight && Routing::rows_of(result) >= StoredProduct::LEAST_ROWS && can_multiply(result);
}

struct FewRows final : Provider {
    bool supports(void *, const Tensor * result) override {
        if (!can_multiply(result)) return false;
        const Tensor * w = result->source[0];
        // A weight without data is being offered by a model that loads.
        return w->buffer && w->buffer->type == &buffer_type && (w->data || accepting);
    }
    Operation * operation(const Tensor * result) override {
        switch (result->operation) {
            case FLASH_ATTENTION: {
                const Tensor * keys = result->source[1], * values = result->source[2], * mask = result->source[3];
                if (!is_served(keys) || !allowed(ATTENTIONS, keys) || !allowed(ATTENTIONS, values)) return nullptr;
                return mask ? attention<Attention>(result) : attention<FullAttention>(result);
            }
            case GATED_DELTA_NET: {
                const Tensor * read = result->source[5]->view_of;
                return recurrence<DeltaRule>(result, read && read->operation == GET_ROWS ? read->source[0] : nullptr);
            }
            case GET_ROWS: return recurrence<ReadStates>(result, result->source[0]);
            case COPY: return recurrence<WriteStates>(result, result);
            case SET_ROWS: return recurrence<WriteWindows>(result, result);
            default:
                if (supports(nullptr, result)) return &product_operation;
                return is_encoders_product(result) ? &stored_product_operation : nullptr;
        }
    }
} few_rows;

// llama.cpp writes each weight of an extra buffer type whole. Experts go one by one, so that few are resident twice.
void write_weight(Buffer *, Tensor * w, const void * data, size_t, size_t) {
    const int64_t threads = std::clamp<int64_t>(w->stride[2] >> 20, 1, repacking_threads);
    for (int64_t expert = 0; expert < w->shape[2]; expert++) {
        const size_t at = expert * w->stride[2];
        const auto share = [&](int64_t i) { repack_share(w, static_cast<const uint8_t *>(data) + at, w->data + at, i, threads); };
        std::vector<std::thread> team;
        for (int64_t i = 1; i < threads; i++) team.emplace_back(share, i);
        share(0);
        for (auto & thread : team) thread.join();
        if (release_sources) Pages(data, (expert + 1) * w->stride[2]).release();
    }
}

// Linux zeroes a dropped page when it is next used, so a cache takes neither time nor memory until it fills.
void clear_lazily(Buffer * buffer, uint8_t value) {
    uint8_t * const base = buffer->base(buffer);
    const Pages pages(base, buffer->size);
    if (value || !pages.release()) memset(base, value, buffer->size);
    else std::fill(base, pages.begin, 0), std::fill(pages.end, base + buffer->size, 0);
}

Buffer * (*allocate_in_cpu)(BufferType *, size_t);

Buffer * allocate_weights(BufferType *, size_t size) {
    Buffer * buffer = allocate_in_cpu(host.plain_buffer_type, size);
    if (!buffer) return nullptr;
    Pages(buffer->base(buffer), size).make_huge();
    buffer->type = &buffer_type;
    buffer->write = write_weight;
    buffer->read = buffer->write_2d = buffer->read_2d = buffer->copy = nullptr;
    buffer->write_many = buffer->read_many = buffer->copy_many = nullptr;
    return buffer;
}

// Stands in for the CPU's own allocator, from which a KV cache comes, and all of an encoder.
Buffer * allocate_plain(BufferType * type, size_t size) {
    Buffer * buffer = allocate_in_cpu(type, size);
    if (buffer && accepting) {
        buffer->reset = served;
        if (Pages::RELEASING_ZEROES) buffer->clear = clear_lazily;
        Pages(buffer->base(buffer), size).make_huge();
    }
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

EXPORT BufferType * few_rows_install(const Host * given) {
    host = *given;
    buffer_type.name = [](BufferType *) { return "CPU_FEW_ROWS"; };
    buffer_type.allocate = allocate_weights;
    buffer_type.alignment = [](BufferType *) -> size_t { return 64; };
    buffer_type.device = host.device;
    buffer_type.provider = &few_rows;
    auto & types = host.extra_buffer_types();
    types.insert(types.begin(), &buffer_type);
    offered = types;
    offered.push_back(nullptr);
    find_in_cpu_registry = std::exchange(host.registry->find, find);
    allocate_in_cpu = std::exchange(host.plain_buffer_type->allocate, allocate_plain);
    return &buffer_type;
}

// Whether the weights and caches that this thread loads from now on use the kernels, and whether a weight's source
// pages are dropped once it is repacked. Those are the model file's mapping, which would otherwise stay resident as a
// second copy.
EXPORT void few_rows_accept(bool accept, bool release, int threads) {
    accepting = accept, release_sources = release, repacking_threads = threads;
}

// Products with this many outputs compute only their first few, and leave the rest undefined.
EXPORT void few_rows_cut(int64_t outputs, int64_t first) { vocabulary = outputs, short_list = first; }

EXPORT void few_rows_refuse(int kind, int type) { refused[kind] |= uint64_t(1) << type; }

EXPORT int64_t few_rows_count(int kind) { return counts[kind]; }

EXPORT int32_t few_rows_read(const uint8_t * from, int64_t size) { return read_memory(from, size); }

EXPORT int32_t few_rows_multiply(int64_t count) { return multiply_at_best(count); }
