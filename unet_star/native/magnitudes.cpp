// `add_magnitudes` of star/generators/kernels.py, in one pass over the generators.
#include "machine.h"

// A block of generators, as star/generators/block.py holds it.
struct Windows {
    const void* values;    // [count, channels, size...]
    const Index* origins;  // [count, 3]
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

template <class T>
INLINE void add_magnitudes_of(const Windows& in, Index c, double* radius, uint8_t* alive) {
    // Rows that are whole lie end to end, in the window and in the tensor.
    const Index rows = in.size[2] == in.shape[2] ? 1 : in.size[1], length = in.size[1] * in.size[2] / rows;
    for (Index n = 0; n < in.count; n++) {
        const T* window = (const T*)in.values + in.inside(n, c, 0, 0);
        if (std::any_of(window, window + in.volume(), [](T value) { return value != 0; })) {
#pragma omp atomic write
            alive[n] = 1;
        } else
            continue;
        for (Index z = 0; z < in.size[0]; z++)
            for (Index y = 0; y < rows; y++) {
                const T* source = (const T*)in.values + in.inside(n, c, z, y);
                double* __restrict target = radius + in.outside(n, c, z, y);
                for (Index x = 0; x < length; x++) target[x] += std::abs(source[x]);
            }
    }
}

template <class T>
void add_magnitudes(const Machine& machine, const Windows& in, double* radius, uint8_t* alive) {
#pragma omp parallel for num_threads(machine.threads_for(in.count * in.channels * in.volume()))
    for (Index c = 0; c < in.channels; c++)
        machine.run([&](auto) INLINE_LAMBDA { add_magnitudes_of<T>(in, c, radius, alive); });
}

extern "C" void add_magnitudes32(Machine& m, Windows& in, double* radius, uint8_t* alive) {
    add_magnitudes<float>(m, in, radius, alive);
}
extern "C" void add_magnitudes64(Machine& m, Windows& in, double* radius, uint8_t* alive) {
    add_magnitudes<double>(m, in, radius, alive);
}
