// Convolution with vectors along the rows of a window: best for large windows with few channels.
#include "windows.h"

// A few output channels of one output phase, with the taps that are not zero for them.
struct Panel {
    Index channel, channels, phase[3], first_tap, taps, first_weight;
};

struct Stencil {
    const Panel* panels;
    const Index* taps;    // [tap_count, 4]: channel, then z, y, x from `first`
    const void* weights;  // for each panel [taps, channels]
    Index panel_count, tap_count, step[3], spread[3], first[3], span[3];
};

template <class T, int BYTES, int CHANNELS, int VECTORS>
INLINE void multiply_tile(const T* patch, const Index* starts, const Index* offsets, const T* weights, Index taps,
                          T* sums, Index pitch) {
    typedef T Vector __attribute__((vector_size(BYTES), aligned(sizeof(T)), may_alias));
    Vector sum[CHANNELS][VECTORS] = {};
    const T* from[VECTORS];
    for (int v = 0; v < VECTORS; v++) from[v] = patch + starts[v];
    for (Index t = 0; t < taps; t++, weights += CHANNELS) {
        Vector x[VECTORS];
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; v++) x[v] = *(const Vector*)(from[v] + offsets[t]);
#pragma GCC unroll 8
        for (int c = 0; c < CHANNELS; c++)
#pragma GCC unroll 8
            for (int v = 0; v < VECTORS; v++) sum[c][v] += weights[c] * x[v];
    }
#pragma GCC unroll 8
    for (int c = 0; c < CHANNELS; c++)
#pragma GCC unroll 8
        for (int v = 0; v < VECTORS; v++) *(Vector*)(sums + c * pitch + starts[v]) = sum[c][v];
}

template <class T, int BYTES, int CHANNELS = 6>
INLINE void multiply(Index channels, const T* patch, const std::vector<Index>& starts, const Index* offsets,
                     const T* weights, Index taps, T* sums, Index pitch) {
    if constexpr (CHANNELS > 1)
        if (channels < CHANNELS)
            return multiply<T, BYTES, CHANNELS - 1>(channels, patch, starts, offsets, weights, taps, sums, pitch);
    const Index *at = starts.data(), *end = at + starts.size();
    if constexpr (BYTES == 64)  // only AVX-512 has the registers for four vectors
        for (; at + 4 <= end; at += 4) multiply_tile<T, BYTES, CHANNELS, 4>(patch, at, offsets, weights, taps, sums, pitch);
    for (; at + 2 <= end; at += 2) multiply_tile<T, BYTES, CHANNELS, 2>(patch, at, offsets, weights, taps, sums, pitch);
    if (at < end) multiply_tile<T, BYTES, CHANNELS, 1>(patch, at, offsets, weights, taps, sums, pitch);
}

// The input is copied into a zero-padded patch, split by phase of the step, so that each tap is one flat offset.
struct Plan {
    const Windows &in, &out;
    const Stencil& stencil;
    Index cells[3];  // output positions of each phase in one slab
    Index grid[3], pitch, phases;
    std::vector<Index> offsets, starts;

    Plan(const Windows& in, const Windows& out, const Stencil& s, const Index* all, Index slab, Index lanes)
        : in(in), out(out), stencil(s), cells{slab, all[1], all[2]} {
        for (int a = 0; a < 3; a++) grid[a] = cells[a] + (s.span[a] - 1) / s.step[a];
        pitch = grid[0] * grid[1] * grid[2] + lanes;
        phases = s.step[0] * s.step[1] * s.step[2];
        for (const Index* t = s.taps; t < s.taps + 4 * s.tap_count; t += 4)
            offsets.push_back(row(t[0], t[1], t[2]) + t[3] % s.step[2] * pitch + t[3] / s.step[2]);
        Index covered = 0;
        for (Index z = 0; z < cells[0]; z++)
            for (Index y = 0; y < cells[1]; y++) {
                Index start = (z * grid[1] + y) * grid[2];
                for (covered = std::max(covered, start); covered < start + cells[2]; covered += lanes)
                    starts.push_back(covered);
            }
    }
    Index row(Index c, Index z, Index y) const {
        const Index* step = stencil.step;
        if (phases == 1) return c * pitch + (z * grid[1] + y) * grid[2];
        return (c * phases + (z % step[0] * step[1] + y % step[1]) * step[2]) * pitch +
               (z / step[0] * grid[1] + y / step[1]) * grid[2];
    }
};

template <class T>
INLINE void pack(const Plan& plan, Index n, const Index* cell, T* patch) {
    const Windows& in = plan.in;
    const Index step = plan.stencil.step[2];
    Index shift[3], from[3], to[3];
    for (int a = 0; a < 3; a++) {
        shift[a] = in.origins[3 * n + a] - cell[a] * plan.stencil.step[a] - plan.stencil.first[a];
        from[a] = std::max<Index>(0, -shift[a]);
        to[a] = std::min(in.size[a], plan.grid[a] * plan.stencil.step[a] - shift[a]);
    }
    for (Index phase = 0; phase < step; phase++) {
        const Index x0 = from[2] + ((phase - from[2] - shift[2]) % step + step) % step;
        const Index length = (to[2] - x0 + step - 1) / step, column = phase * plan.pitch + (x0 + shift[2]) / step;
        for (Index z = from[0]; z < to[0]; z++)
            for (Index y = from[1]; y < to[1]; y++) {
                const Index row = plan.row(0, z + shift[0], y + shift[1]) + column;
                for (Index c = 0; c < in.channels; c++) {
                    T* __restrict target = patch + row + c * plan.phases * plan.pitch;
                    const T* source = (const T*)in.values + in.inside(n, c, z, y) + x0;
                    const T* scale = in.scale ? (const T*)in.scale + in.outside(n, c, z, y) + x0 : nullptr;
                    if (!scale)
                        for (Index x = 0; x < length; x++) target[x] = source[x * step];
                    else if (step == 1)
                        for (Index x = 0; x < length; x++) target[x] = source[x] * scale[x];
                    else
                        for (Index x = 0; x < length; x++) target[x] = source[x * step] * scale[x * step];
                }
            }
    }
}

template <class T>
INLINE void unpack(const Plan& plan, const Panel& panel, Index n, const Index* cell, const T* sums) {
    const Windows& out = plan.out;
    const Index* spread = plan.stencil.spread;
    Index shift[3], from[3], to[3];
    for (int a = 0; a < 3; a++) {
        shift[a] = cell[a] * spread[a] + panel.phase[a] - out.origins[3 * n + a];
        from[a] = shift[a] < 0;
        to[a] = std::min(plan.cells[a], (out.size[a] - shift[a] + spread[a] - 1) / spread[a]);
    }
    const Index gap = spread[2], length = to[2] - from[2];
    for (Index c = 0; c < panel.channels; c++)
        for (Index z = from[0]; z < to[0]; z++)
            for (Index y = from[1]; y < to[1]; y++) {
                const T* source = sums + c * plan.pitch + (z * plan.grid[1] + y) * plan.grid[2] + from[2];
                T* __restrict target = (T*)out.values + from[2] * gap + shift[2] +
                                       out.inside(n, panel.channel + c, z * spread[0] + shift[0], y * spread[1] + shift[1]);
                if (gap == 1)
                    for (Index x = 0; x < length; x++) target[x] = source[x];
                else
                    for (Index x = 0; x < length; x++) target[x * gap] = source[x];
            }
}

// The vectors of one slab that hold a wanted output, of any phase.
INLINE void find_wanted(const Plan& plan, const Index* cell, const uint8_t* wanted, Index lanes, std::vector<Index>& starts) {
    static thread_local std::vector<uint8_t> marks;
    const Index *spread = plan.stencil.spread, *shape = plan.out.shape;
    Index stop[3];
    for (int a = 0; a < 3; a++) stop[a] = std::min((cell[a] + plan.cells[a]) * spread[a], shape[a]);
    marks.assign(plan.pitch, 0);
    for (Index z = cell[0] * spread[0]; z < stop[0]; z++)
        for (Index y = cell[1] * spread[1]; y < stop[1]; y++) {
            uint8_t* mark = &marks[((z / spread[0] - cell[0]) * plan.grid[1] + y / spread[1] - cell[1]) * plan.grid[2]];
            const uint8_t* row = wanted + (z * shape[1] + y) * shape[2];
            for (Index phase = 0; phase < spread[2]; phase++)
                for (Index x = cell[2] * spread[2] + phase, at = 0; x < stop[2]; x += spread[2]) mark[at++] |= row[x];
        }
    starts.clear();
    for (Index start : plan.starts)
        if (std::memchr(&marks[start], 1, lanes)) starts.push_back(start);
}

template <class T, int BYTES>
INLINE void convolve_slab(const Plan& plan, Index n, Index z, const uint8_t* wanted, T* patch, T* sums) {
    static thread_local std::vector<Index> some;
    const Stencil& s = plan.stencil;
    Index cell[3];
    for (int a = 0; a < 3; a++) cell[a] = plan.out.origins[3 * n + a] / s.spread[a];
    cell[0] += z;
    if (wanted) {
        find_wanted(plan, cell, wanted, BYTES / sizeof(T), some);
        std::memset(sums, 0, 6 * plan.pitch * sizeof(T));
    }
    const std::vector<Index>& starts = wanted ? some : plan.starts;
    if (!starts.empty()) {
        std::memset(patch, 0, plan.in.channels * plan.phases * plan.pitch * sizeof(T));
        pack(plan, n, cell, patch);
    }
    for (const Panel* panel = s.panels; panel < s.panels + s.panel_count; panel++) {
        multiply<T, BYTES>(panel->channels, patch, starts, plan.offsets.data() + panel->first_tap,
                           (const T*)s.weights + panel->first_weight, panel->taps, sums, plan.pitch);
        unpack(plan, *panel, n, cell, sums);
    }
}

// Outside the `wanted` voxels, if there is such a mask, an output may be left zero.
template <class T>
void convolve(const Machine& machine, const Windows& in, const Windows& out, const Stencil& s, const Index* cells,
              const uint8_t* wanted) {
    const Index plane = in.channels * s.step[0] * (cells[1] * s.step[1] + s.span[1]) * (cells[2] * s.step[2] + s.span[2]);
    const int threads = machine.threads_for(in.count * cells[0] * cells[1] * cells[2] * s.tap_count / 8);
    // Slabs keep the patch in the second-level cache, and give a lone window to all threads.
    const Index fitting = std::max<Index>(2, 400000 / (plane * sizeof(T)));
    const Index parts = std::max<Index>((cells[0] + fitting - 1) / fitting, in.count < 4 * threads ? threads : 1);
    const Index slab = (cells[0] + parts - 1) / parts, slabs = (cells[0] + slab - 1) / slab;
    const Plan plan(in, out, s, cells, slab, machine.vector_bytes() / sizeof(T));
#pragma omp parallel num_threads(threads)
    {
        static thread_local std::vector<T> scratch;
        const size_t patch = in.channels * plan.phases * plan.pitch;
        scratch.resize(std::max<size_t>(scratch.size(), patch + 6 * plan.pitch));
#pragma omp for schedule(dynamic)
        for (Index item = 0; item < in.count * slabs; item++)
            machine.run([&](auto bytes) INLINE_LAMBDA {
                convolve_slab<T, bytes>(plan, item / slabs, item % slabs * slab, wanted, scratch.data(), scratch.data() + patch);
            });
    }
}

extern "C" void convolve_rows32(Machine& m, Windows& in, Windows& out, Stencil& s, Index* cells, uint8_t* wanted) {
    convolve<float>(m, in, out, s, cells, wanted);
}
extern "C" void convolve_rows64(Machine& m, Windows& in, Windows& out, Stencil& s, Index* cells, uint8_t* wanted) {
    convolve<double>(m, in, out, s, cells, wanted);
}
