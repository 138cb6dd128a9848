// One thread's sums for a table with one float an id, in one mini-batch.
#pragma once

#include <cstdint>

#include "../memory.h"

namespace ctr {

// An id's gradient, and the row weights of its entries, which scale its penalty.
using ScalarSum = float __attribute__((vector_size(8)));

// Every id has its place, so that adding to it waits for no lookup. All are zero between steps.
struct ScalarSums {
  static constexpr int kBlockIds = kLineFloats;
  static constexpr int kGroupBlocks = kLineBytes;  // whose flags fill a cache line

  explicit ScalarSums(int64_t ids)
      : sums(round_up(ids, kBlockIds)), touched(round_up(ids / kBlockIds + 1, kGroupBlocks)) {}

  Buffer<ScalarSum> sums;
  Buffer<bool> touched;  // for each block
};

}  // namespace ctr
