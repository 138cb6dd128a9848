// Checks of the rows. Nothing else checks them, so they come before any other use.
#pragma once

#include <cstdint>

#include "problem.h"

namespace ctr {

// Returns the position of the first id outside [0, limit), or -1.
int64_t find_bad_id(const int32_t* ids, int64_t count, int64_t limit);

// Returns the first of the ragged rows whose slots do not rise within [0, limit), or -1.
int64_t find_bad_slots(const Rows& rows, int limit);

}  // namespace ctr
