// Shares a node's work out as it is done, so that a slow core takes less of it.
#pragma once
#include <atomic>

#include "interface.h"

// Counters in the scratch memory would need a barrier to be cleared. These are the node's last two parameters, which ggml
// clears and does not use. The last thread to finish clears them again, for the graph's next run.
class Claims {
    std::atomic<int32_t> & taken, & finished;
    const int threads;

    static std::atomic<int32_t> & parameter(Tensor * node, int which) {
        return reinterpret_cast<std::atomic<int32_t> &>(node->parameters[which]);
    }

  public:
    Claims(Tensor * node, const Worker & worker)
        : taken(parameter(node, 14)), finished(parameter(node, 15)), threads(worker.count) {}

    ~Claims() {
        if (finished.fetch_add(1, std::memory_order_acq_rel) + 1 < threads) return;
        taken.store(0, std::memory_order_relaxed);
        finished.store(0, std::memory_order_relaxed);
    }

    int64_t so_far() const { return taken.load(std::memory_order_relaxed); }
    // Gives the first of them.
    int64_t take(int64_t count) { return taken.fetch_add(count, std::memory_order_relaxed); }
};
