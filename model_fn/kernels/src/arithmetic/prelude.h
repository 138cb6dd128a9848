// Comes first in each instruction set's file.
//
// That file defines the vector type below, then includes passes.h inside an unnamed namespace.
// Every outside header is included here, before the target is raised. Otherwise the linker could
// keep an AVX-512 copy of some shared inline function, and run it on a CPU without AVX-512.
//
//   kLanes, Vec              floats in a vector; the vector, with + - * /
//   Mask, first_lanes(n)     the first min(n, kLanes) lanes, for n >= 1
//   load(p, mask)            other lanes are zero, and their memory is not read
//   store(p, x, mask)
//   nonzero_lanes(x)         one bit a lane
//   sum(x), inverse_sqrt(x)
//   transpose(Vec (&)[T])    as a T x T matrix of blocks, for blocks of 4 lanes or more
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <memory>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "../memory.h"
#include "../problem.h"
#include "../scratch/scratch.h"
#include "../worker.h"

#define CTR_PRAGMA(...) _Pragma(#__VA_ARGS__)

#ifdef __clang__
#define CTR_BEGIN_TARGET(features) \
  CTR_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define CTR_END_TARGET CTR_PRAGMA(clang attribute pop)
#else
#define CTR_BEGIN_TARGET(features) CTR_PRAGMA(GCC push_options) CTR_PRAGMA(GCC target(features))
#define CTR_END_TARGET CTR_PRAGMA(GCC pop_options)
#endif
