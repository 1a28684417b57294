// A block of generators, as star/block.py holds it.
#pragma once
#include "machine.h"

struct Windows {
    void* values;          // [count, channels, size...]
    const Index* origins;  // [count, 3]
    const void* scale;     // [channels, shape...] or null
    Index count, channels, size[3], shape[3];

    Index volume() const { return size[0] * size[1] * size[2]; }
    // Where a row of one window starts, in `values` and in the whole tensor.
    Index inside(Index n, Index c, Index z, Index y) const {
        return (((n * channels + c) * size[0] + z) * size[1] + y) * size[2];
    }
    Index outside(Index n, Index c, Index z, Index y) const {
        const Index* o = origins + 3 * n;
        return ((c * shape[0] + o[0] + z) * shape[1] + o[1] + y) * shape[2] + o[2];
    }
};
