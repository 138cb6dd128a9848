// What the kernels read and write, as plain pointers into memory that the caller owns.
//
// B rows, S slots a row, E entries in all rows, N ids, F fields, K factors, M regions.
#pragma once

#include <cstdint>

namespace ctr {

enum class Kind { kLr, kFm, kFfm, kMlr, kPoly2 };

// Rows are ragged, with an entry for only some slots, or else all S entries long.
struct Rows {
  int64_t count;
  const int32_t* ids;     // [E], each in [0, N)
  const float* values;    // [E]; 0 marks padding
  int64_t length;         // S, unless ragged
  bool same_values;       // whether `values` is [S], and serves every row; never if ragged
  const int64_t* starts;  // [B + 1], or null unless ragged
  const int32_t* slots;   // [E], rising within a row, or null unless ragged
  const float* labels;    // [B], for training only
  const float* weights;

  // The position of a row's first entry.
  int64_t start(int64_t row) const { return starts ? starts[row] : row * length; }
};

struct Model {
  Kind kind;
  int slots;
  const int32_t* slot_fields;  // [S], non-decreasing
  int64_t ids;
  int64_t width;       // floats in a row of v: K for FM, F * K for FFM, 2 M for MLR, else 0
  float* bias;         // for training only
  float* w;            // [N]
  float* v;            // [N, width], or POLY2's pair weights
  int64_t buckets;     // POLY2's pair weights, fewer than 2^31
  const char* paired;  // [S], for POLY2: whether each slot makes pairs

  int fields() const { return slot_fields[slots - 1] + 1; }
};

// What becomes of each id's gradient, once its L2 is added.
struct Update {
  enum Rule { kAdagrad, kReport };

  Rule rule;
  // In the shapes of the model's own. They hold AdaGrad's accumulators, or receive the gradients.
  float* bias;
  float* w;
  float* v;
  const float* penalties;  // [N, 2]: each id's L2 on w and on v
  float pair_penalty;      // POLY2's, in place of that on v
  float linear_rate;
  float factor_rate;
};

struct Scores {
  float* linear;  // [B]
  float* interaction;
  float* logits;  // for training only
};

// The half-open run of rows that one thread takes.
struct Range {
  int64_t begin;
  int64_t end;

  Range part(int index, int parts) const {
    const int64_t size = end - begin;
    return {begin + size * index / parts, begin + size * (index + 1) / parts};
  }
};

}  // namespace ctr
