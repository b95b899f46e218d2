// What differs between Linux, macOS and Windows.
#pragma once
#include <algorithm>
#include <cstddef>
#include <cstdint>

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
// windows.h would bring hundreds of macros with it.
extern "C" __declspec(dllimport) int VirtualUnlock(void * address, size_t size);
inline uintptr_t page_size() { return 4096; }
#else
#include <sys/mman.h>
#include <unistd.h>
#define EXPORT extern "C" __attribute__((visibility("default")))
inline uintptr_t page_size() { return getpagesize(); }
#endif
#ifdef __linux__
#include <sys/syscall.h>
#endif

struct Pages {
    uint8_t * begin, * end;  // the whole ones in a range

    Pages(const void * from, size_t size) {
        const uintptr_t page = page_size(), first = (uintptr_t(from) + page - 1) / page * page;
        begin = reinterpret_cast<uint8_t *>(first);
        end = reinterpret_cast<uint8_t *>(std::max(first, (uintptr_t(from) + size) / page * page));
    }

    // They stop being resident. Those of a file's mapping are read again if they are needed.
    bool release() const {
#ifdef _WIN32
        // On pages that are not locked, this takes them from the working set and reports a failure.
        return begin < end && !VirtualUnlock(begin, end - begin);
#else
        return begin < end && !madvise(begin, end - begin, MADV_DONTNEED);
#endif
    }

#ifdef __linux__
    static constexpr bool RELEASING_ZEROES = true;
    void make_huge() const { madvise(begin, end - begin, MADV_HUGEPAGE); }
#else
    static constexpr bool RELEASING_ZEROES = false;
    void make_huge() const {}
#endif
};

#ifdef __x86_64__
// Linux lets a process use Intel's matrix registers once it has asked. Windows needs no asking.
inline bool matrices_allowed() {
#ifdef __linux__
    constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
    static const bool allowed = !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
    return allowed;
#else
    return true;
#endif
}
#endif
