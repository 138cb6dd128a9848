// The update: each id belongs to one share, which totals its gradients and takes the step.
#pragma once

#include "spans.h"

// Neighbouring ids share an owner, so that two threads never write to one cache line of w.
inline int owner(int32_t id, int shares) {
  const uint32_t hash = static_cast<uint32_t>(id) / kLineFloats * 0x9e3779b9u;
  return static_cast<uint64_t>(hash) * shares >> 32;
}

// Lists the entries before `end` that a share owns, and returns their number.
inline int64_t select_owned(const Gradients& gradients, int64_t end, int share, int shares,
                            int32_t* entries) {
  int64_t count = 0;
  for (int64_t entry = Gradients::kFirst; entry < end; ++entry) {
    entries[count] = entry;
    const int32_t id = gradients.id(entry);
    count += (id != Gradients::kReleased) & (owner(id, shares) == share);
  }
  return count;
}

// How many entries ahead to prefetch, so that about the same number of lines is on its way.
inline int64_t lookahead(int64_t width) { return 2 + 512 / (width + kLineFloats); }

inline void merge(const Gradients& from, Gradients& into, int share, int shares, int64_t width) {
  int32_t* entries = into.selection();
  const int64_t count = select_owned(from, from.published_end(), share, shares, entries);
  const int64_t ahead = lookahead(width);
  Gradients::Writer writer = into.open();
  for (int64_t i = 0; i < count; ++i) {
    if (width > 0 && i + ahead < count) prefetch(from.row(entries[i + ahead]), width);
    const int32_t entry = entries[i];
    add_scaled(writer.add(from.id(entry), from.sums(entry)), 1, from.row(entry), writer.stride);
  }
  into.close(writer);
}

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

[[gnu::always_inline]] inline void update_id(const Model& model, const Update& update, int64_t id,
                                             Sums sums, const float* v_gradient) {
  const float* penalties = update.penalties + 2 * id;
  const float w_gradient = sums[kWGradient] + sums[kMass] * penalties[0] * model.w[id];
  step(update.rule, model.w[id], update.w[id], w_gradient, update.linear_rate);
  if (model.width == 0) return;
  step(update.rule, model.v + id * model.width, update.v + id * model.width, v_gradient,
       sums[kMass] * penalties[1] - sums[kSelfPairs], update.factor_rate, model.width);
}

[[gnu::always_inline]] inline void prefetch_scalars(const Model& model, const Update& update,
                                                    int64_t id) {
  __builtin_prefetch(model.w + id);
  __builtin_prefetch(update.w + id);
  __builtin_prefetch(update.penalties + 2 * id);
}

inline void update_ids(const Model model, const Update update, Gradients& gradients, int share,
                       int shares) {
  int32_t* entries = gradients.selection();
  const int64_t count = select_owned(gradients, gradients.end(), share, shares, entries);
  const int64_t width = model.width;
  const int64_t ahead = lookahead(width);
  for (int64_t i = 0; i < count; ++i) {
    if (i + ahead < count) {
      const int64_t next = gradients.id(entries[i + ahead]);
      prefetch_scalars(model, update, next);
      if (width > 0) {
        prefetch(model.v + next * width, width);
        prefetch(update.v + next * width, width);
        prefetch(gradients.row(entries[i + ahead]), width);
      }
    }
    const int32_t entry = entries[i];
    update_id(model, update, gradients.id(entry), gradients.sums(entry), gradients.row(entry));
  }
}

inline void update_share(const Model& model, const Update& update,
                         std::vector<Gradients>& gradients, int share) {
  const int shares = gradients.size();
  double bias_gradient = 0;
  for (int other = 0; other < shares; ++other) {
    bias_gradient += gradients[other].bias_gradient();
    if (other != share) merge(gradients[other], gradients[share], share, shares, model.width);
  }
  update_ids(model, update, gradients[share], share, shares);
  if (share == 0) step(update.rule, *model.bias, *update.bias, bias_gradient, update.linear_rate);
}
