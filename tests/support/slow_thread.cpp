// Two threads share a product, twice over. One is held in its first claim until the other has left.
// For each run it prints how many strips the held thread took, the other's, and how many were not done exactly once.
#include <cstdio>
#include <thread>

#include "multiply.h"

constexpr int STRIPS = 1024, WIDTH = 2048;
thread_local int thread_index;
std::atomic<bool> other_has_left;
std::atomic<int> taken[2], done[STRIPS];
int held;

struct Counting : IntegerProduct<Q4_0> {
    void run(const Panel<Input> & panel) const {
        while (thread_index == held && !other_has_left) std::this_thread::yield();
        taken[thread_index] += panel.strips;
        for (int64_t s = 0; s < panel.strips; s++) done[panel.first_strip + s]++;
    }
};

int main() {
    std::vector<float> inputs(WIDTH), outputs(STRIPS * STRIP);
    std::vector<uint8_t> weights(size_t(STRIPS) * STRIP * WIDTH / 32 * Q4_0::BYTES);
    const auto matrix = [](int64_t width, int64_t height, void * data) {
        Tensor tensor{};
        tensor.shape[0] = width, tensor.shape[1] = height, tensor.shape[2] = tensor.shape[3] = 1;
        tensor.data = static_cast<uint8_t *>(data);
        return tensor;
    };
    Tensor w = matrix(WIDTH, STRIPS * STRIP, weights.data()), x = matrix(WIDTH, 1, inputs.data());
    Tensor y = matrix(STRIPS * STRIP, 1, outputs.data());
    w.stride[1] = WIDTH / 32 * Q4_0::BYTES;
    y.operation = MATRIX_PRODUCT, y.source[0] = &w, y.source[1] = &x;
    Counting * const method = nullptr;
    std::vector<uint8_t> scratch(multiply_scratch(method, &y, 2));
    const auto work = [&](int index) {
        Routing routing;
        thread_index = index;
        multiply(method, Worker{index, 2, scratch.size(), scratch.data(), nullptr}, &y, w.data, routing, y.shape[0]);
        other_has_left = true;
    };
    for (held = 0; held < 2; held++) {
        other_has_left = false;
        std::thread second(work, 1);
        work(0);
        second.join();
        int wrong = 0;
        for (auto & count : done) wrong += count.exchange(0) != 1;
        printf("%d %d %d\n", taken[held].exchange(0), taken[1 - held].exchange(0), wrong);
    }
}
