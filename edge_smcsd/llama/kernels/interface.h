// The parts of llama.cpp's private CPU interface that the plug-in touches, declared by layout.
// They hold for the pinned version only; docs/development.md says how to check them against another.
#pragma once
#include <cstddef>
#include <cstdint>
#include <vector>

struct Buffer;

struct Tensor {
    int32_t type;
    Buffer * buffer;
    int64_t shape[4];
    size_t stride[4];
    int32_t operation, parameters[16], flags;
    Tensor * source[10];
    Tensor * view_of;
    size_t view_offset;
    uint8_t * data;
};

struct Worker {
    int index, count;
    size_t scratch_size;
    uint8_t * scratch;
    void * pool;
};

struct Operation {
    virtual ~Operation() = default;
    virtual bool scratch_size(int threads, const Tensor * result, size_t & size) = 0;
    virtual bool compute(Worker * worker, Tensor * result) = 0;
};

struct Provider {
    virtual ~Provider() = default;
    virtual bool supports(void * device, const Tensor * result) = 0;
    virtual Operation * operation(const Tensor * result) = 0;
};

struct BufferType {
    const char * (*name)(BufferType *);
    Buffer * (*allocate)(BufferType *, size_t);
    void * allocate_many;
    size_t (*alignment)(BufferType *);
    void * optional[4];
    void * device;
    Provider * provider;
};

struct Buffer {
    void * free;
    uint8_t * (*base)(Buffer *);
    void * initialise, * fill;
    void (*write)(Buffer *, Tensor *, const void * data, size_t offset, size_t size);
    void * read, * write_2d, * read_2d, * copy;
    void (*clear)(Buffer *, uint8_t value);
    void (*reset)(Buffer *);
    void * write_many, * read_many, * copy_many;
    BufferType * type;
    void * context;
    size_t size;
};

struct Registry {
    int version;
    void * name, * device_count, * device;
    void * (*find)(Registry *, const char * function);
};

enum { NO_OPERATION = 0, MATRIX_PRODUCT = 28, EXPERT_PRODUCT = 29, FLASH_ATTENTION = 71 };
enum { COPY = 33, GET_ROWS = 39, SET_ROWS = 41, GATED_DELTA_NET = 83 };
enum { TYPE_F32 = 0, TYPE_F16 = 1, TYPE_Q4_0 = 2, TYPE_Q4_1 = 3, TYPE_Q5_0 = 6, TYPE_Q8_0 = 8, TYPE_I32 = 26 };
enum { TYPE_Q2_K = 10, TYPE_Q3_K = 11, TYPE_Q4_K = 12, TYPE_Q5_K = 13, TYPE_Q6_K = 14 };
enum { TYPE_IQ4_NL = 20, TYPE_IQ4_XS = 23, TYPE_MXFP4 = 39 };

// What we call. It is handed over, not linked: a portable llama.cpp chooses its CPU library at run time.
struct Host {
    void (*barrier)(void * pool);
    std::vector<BufferType *> & (*extra_buffer_types)();
    Registry * registry;
    void * device;
    BufferType * plain_buffer_type;
};

inline Host host;
