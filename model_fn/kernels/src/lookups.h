// The lookups and the update of a table, for a model whose other layers are stock ops.
//
// They wait for memory and not for arithmetic, so they are plain loops, compiled once.
#pragma once

#include <cstdint>
#include <vector>

#include "problem.h"

namespace ctr {

// Numbers the distinct ids of a batch in rising order. It keeps its memory from call to call.
class DistinctIds {
 public:
  explicit DistinctIds(int64_t limit) : words_(limit / 64 + 1) {}

  // Takes the ids, each below the limit, and returns the number of distinct ones.
  int64_t mark(const Rows& rows);

  // Writes those ids, each entry's position among them, and their rows' weights, padding aside.
  void write(const Rows& rows, int32_t* distinct, int32_t* index, float* mass) const;

 private:
  std::vector<uint64_t> words_;                                        // a bit for each id
  std::vector<int32_t> before_ = std::vector<int32_t>(words_.size());  // the ids in earlier words
  std::vector<int32_t> used_;  // the words that are not zero
};

// The sums of x_i v_i by field.
struct Pooling {
  const int32_t* slot_fields;
  int64_t fields;
  int64_t ids;
  int64_t width;

  // Takes a table [N, width] to sums [B, F, width].
  void forward(const Rows& rows, const float* table, float* sums) const;
  // Takes the gradient by the sums to that by the table.
  void backward(const Rows& rows, const float* by_sums, float* by_table) const;
};

// Rows of a table, with their gradients [count, width] and the L2 [count] to add to those.
struct RowGradients {
  int64_t count;
  int64_t width;
  const int32_t* ids;
  const float* gradients;
  const float* l2;
};

void adagrad_rows(const RowGradients& rows, float rate, float* table, float* accumulators);

}  // namespace ctr
