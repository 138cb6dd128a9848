// What the kernels read and write, as plain pointers into memory that the caller owns.
//
// B rows, S slots a row, N ids, F fields, K factors.
#pragma once

#include <cstdint>

namespace ctr {

enum class Kind { kLr, kFm, kFfm };

struct Rows {
  int64_t count;
  const int32_t* ids;   // [B, S], each in [0, N)
  const float* values;  // [B, S]; 0 marks padding
  const float* labels;  // [B], for training only
  const float* weights;
};

struct Model {
  Kind kind;
  int slots;
  const int32_t* slot_fields;  // [S], non-decreasing
  int64_t ids;
  int64_t width;  // floats in a row of v: 0 for LR, K for FM, F * K for FFM
  float* bias;    // for training only
  float* w;       // [N]
  float* v;       // [N, width]

  int fields() const { return slot_fields[slots - 1] + 1; }
};

struct Adagrad {
  float* bias_accumulator;
  float* w_accumulator;    // [N]
  float* v_accumulator;    // [N, width]
  const float* penalties;  // [N, 2]: each id's L2 on w and on v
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
