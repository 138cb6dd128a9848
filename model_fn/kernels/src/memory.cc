#include "memory.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace ctr {

#ifdef __linux__

namespace {

constexpr int64_t kHugePageBytes = 2 << 20;
constexpr int kCollapse = 25;  // MADV_COLLAPSE, which headers before Linux 6.1 lack

// Only whole huge pages inside the range: the memory around it belongs to someone else.
void advise(void* start, size_t bytes, int advice) {
  const intptr_t address = reinterpret_cast<intptr_t>(start);
  const intptr_t begin = round_up(address, kHugePageBytes);
  const intptr_t end = (address + bytes) / kHugePageBytes * kHugePageBytes;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, advice);
}

}  // namespace

void prefer_huge_pages(void* start, size_t bytes) { advise(start, bytes, MADV_HUGEPAGE); }

void move_to_huge_pages(void* start, size_t bytes) {
  advise(start, bytes, MADV_HUGEPAGE);
  advise(start, bytes, kCollapse);
}

#else

void prefer_huge_pages(void*, size_t) {}
void move_to_huge_pages(void*, size_t) {}

#endif

}  // namespace ctr
