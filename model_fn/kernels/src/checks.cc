#include "checks.h"

#include <algorithm>

namespace ctr {

int64_t find_bad_id(const int32_t* ids, int64_t count, int64_t limit) {
  // The sign bit of `id | (last - id)` marks a bad id; with no early exit, the loop vectorises.
  const uint32_t last = std::min<int64_t>(limit - 1, INT32_MAX);
  const auto signs = [last](uint32_t id) { return id | (last - id); };
  uint32_t all = 0;
  for (int64_t i = 0; i < count; ++i) all |= signs(ids[i]);
  if (all >> 31 == 0) return -1;
  return std::find_if(ids, ids + count, [&](int32_t id) { return signs(id) >> 31; }) - ids;
}

int64_t find_bad_slots(const Rows& rows, int limit) {
  for (int64_t r = 0; r < rows.count; ++r) {
    const int64_t begin = rows.start(r), end = rows.start(r + 1);
    if (begin == end) continue;
    int bad = rows.slots[begin] < 0 || rows.slots[end - 1] >= limit;
    for (int64_t i = begin + 1; i < end; ++i) bad |= rows.slots[i] <= rows.slots[i - 1];
    if (bad) return r;
  }
  return -1;
}

}  // namespace ctr
