// Our kernels as a program, for a CPU that only an emulator offers. It answers the operations that emulated.py sends.
#include <pthread.h>

#include <cstdio>
#include <memory>
#include <thread>

#include "plugin.cpp"

static bool receive(void * to, size_t size) { return fread(to, 1, size, stdin) == size; }

struct Received : Tensor {
    std::vector<uint8_t> bytes;

    Received() {
        uint64_t size = 0;
        if (!receive(&size, sizeof size) || !receive(static_cast<Tensor *>(this), sizeof(Tensor))) exit(0);
        bytes.resize(size), receive(data = bytes.data(), size);
        buffer = nullptr, view_of = nullptr;
    }
};

static void compute(Operation & operation, Tensor & result, int threads) {
    size_t size;
    operation.scratch_size(threads, &result, size);
    std::vector<uint8_t> scratch(size);
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, nullptr, threads);
    std::vector<std::thread> team;
    for (int i = 0; i < threads; i++)
        team.emplace_back([&, i] {
            Worker worker{i, threads, size, scratch.data(), &barrier};
            operation.compute(&worker, &result);
        });
    for (auto & thread : team) thread.join();
}

int main() {
    host.barrier = [](void * barrier) { pthread_barrier_wait(static_cast<pthread_barrier_t *>(barrier)); };
    Buffer ours{};
    ours.type = &buffer_type, ours.reset = served;
    Recur<DeltaRule> delta_rule;
    for (int32_t threads; receive(&threads, sizeof threads); fflush(stdout)) {
        Received result;
        std::vector<std::unique_ptr<Received>> sources;
        for (Tensor *& source : result.source)
            if (source) source = sources.emplace_back(new Received).get(), source->buffer = &ours;
        Operation * operation = result.operation == GATED_DELTA_NET ? &delta_rule : few_rows.operation(&result);
        putchar(operation != nullptr);
        if (!operation) continue;
        if (operation == &product_operation) write_weight(&ours, sources[0].get(), std::vector(sources[0]->bytes).data(), 0, 0);
        compute(*operation, result, threads);
        fwrite(result.data, 1, result.bytes.size(), stdout);
    }
}
