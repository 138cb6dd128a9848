// What happens to a weight once its gradient is complete.
#pragma once

#include "spans.h"

// `state` is the weight's accumulator, or the place for its gradient.
inline void step(Update::Rule rule, float& parameter, float& state, float gradient, float rate) {
  if (rule == Update::kReport) {
    state = gradient;
    return;
  }
  state += gradient * gradient;
  parameter -= rate * gradient / std::sqrt(state);
}

// The gradient is `partial + decay * parameters`.
inline void step(Update::Rule rule, float* parameters, float* state, const float* partial,
                 float decay, float rate, int64_t count) {
  if (rule == Update::kReport) return add_scaled({partial, state}, decay, parameters, count);
  for_each_vector(count, [&](int64_t at, Mask mask) {
    const Vec parameter = load(parameters + at, mask);
    const Vec gradient = load(partial + at, mask) + decay * parameter;
    const Vec accumulator = load(state + at, mask) + gradient * gradient;
    store(state + at, accumulator, mask);
    store(parameters + at, parameter - rate * gradient * inverse_sqrt(accumulator), mask);
  });
}
