// When the ids of one thread's rows come and go during a mini-batch: memory for EarlyUpdates.
#pragma once

#include <cstdint>

#include "../memory.h"

namespace ctr {

struct Timeline {
  struct Event {
    int32_t id;
    uint32_t row;  // counted from the thread's first
  };

  // Each list has room for an end marker and for one write past its end.
  Timeline(int64_t ids, int64_t capacity)
      : marks(ids), arrivals(capacity + 2), departures(capacity + 2) {}

  Buffer<bool> marks;  // [N], all false between uses
  Buffer<Event> arrivals;
  Buffer<Event> departures;
};

}  // namespace ctr
