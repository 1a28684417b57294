// Convolution with vectors across the output channels: best for small windows with many channels, since it
// multiplies no padding. Each tap is one matrix product over the pairs of positions that it joins.
#include "windows.h"

struct Taps {
    const Index* taps;    // [count, 6]: the output's phase, then the input's offset
    const void* weights;  // [count, in, width]
    Index count, width, step[3], spread[3];
};

struct Pair {
    int32_t from, to;
};

template <class T, int BYTES, int VECTORS, int PAIRS>
INLINE void multiply(const Pair* pairs, const T* inputs, Index channels, const T* weights, Index width, T* sums) {
    typedef T Vector __attribute__((vector_size(BYTES), aligned(sizeof(T)), may_alias));
    Vector sum[PAIRS][VECTORS] = {};
    const T* from[PAIRS];
    for (int p = 0; p < PAIRS; p++) from[p] = inputs + pairs[p].from * channels;
    for (Index c = 0; c < channels; c++, weights += width)
#pragma GCC unroll 8
        for (int p = 0; p < PAIRS; p++)
#pragma GCC unroll 4
            for (int v = 0; v < VECTORS; v++) sum[p][v] += from[p][c] * ((const Vector*)weights)[v];
#pragma GCC unroll 8
    for (int p = 0; p < PAIRS; p++)
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++) ((Vector*)(sums + pairs[p].to * width))[v] += sum[p][v];
}

// Takes the widest panels of output channels that the registers hold, and then narrower ones.
template <class T, int BYTES, int VECTORS = BYTES == 64 ? 4 : 2>
INLINE void multiply_all(const std::vector<Pair>& pairs, Index count, const T* inputs, Index channels, const T* weights,
                         Index width, T* sums, Index done = 0) {
    constexpr Index panel = VECTORS * BYTES / sizeof(T), together = VECTORS == 1 ? 8 : 6;
    for (; done + panel <= width; done += panel)
        for (Index p = 0; p < count; p += together)
            multiply<T, BYTES, VECTORS, together>(&pairs[p], inputs, channels, weights + done, width, sums + done);
    if constexpr (VECTORS > 1) multiply_all<T, BYTES, VECTORS / 2>(pairs, count, inputs, channels, weights, width, sums, done);
}

INLINE void list_pairs(const Windows& in, const Windows& out, const Taps& s, const Index* tap, Index n, Index slot,
                       std::vector<Pair>& pairs) {
    Index from[3], to[3], count[3];
    for (int a = 0; a < 3; a++) {
        // Cell q reads q * step + reads and writes q * spread + writes, counted from each window's origin.
        const Index reads = tap[3 + a] - in.origins[3 * n + a], writes = tap[a] - out.origins[3 * n + a];
        auto above = [](Index x, Index by) { return by == 1 ? x : x > 0 ? (x + by - 1) / by : -(-x / by); };
        const Index first = std::max(above(-reads, s.step[a]), above(-writes, s.spread[a]));
        count[a] = std::min(above(in.size[a] - reads, s.step[a]), above(out.size[a] - writes, s.spread[a])) - first;
        from[a] = first * s.step[a] + reads, to[a] = first * s.spread[a] + writes;
    }
    for (Index z = 0; z < count[0]; z++)
        for (Index y = 0; y < count[1]; y++) {
            const Index source = ((slot * in.size[0] + from[0] + z * s.step[0]) * in.size[1] + from[1] + y * s.step[1]) * in.size[2];
            const Index target = ((slot * out.size[0] + to[0] + z * s.spread[0]) * out.size[1] + to[1] + y * s.spread[1]) * out.size[2];
            for (Index x = 0; x < count[2]; x++)
                pairs.push_back({int32_t(source + from[2] + x * s.step[2]), int32_t(target + to[2] + x * s.spread[2])});
        }
}

template <class T, int BYTES>
INLINE void convolve_group(const Windows& in, const Windows& out, const Taps& s, Index first, Index count,
                           std::vector<T>& scratch, std::vector<Pair>& pairs) {
    const Index spare = count * out.volume();  // where the pairs that only fill a last group write
    scratch.resize(std::max<size_t>(scratch.size(), (spare + 2) * s.width + count * in.volume() * in.channels));
    T *sums = (T*)((uintptr_t(scratch.data()) + 63) / 64 * 64), *inputs = sums + (spare + 1) * s.width;
    std::memset(sums, 0, (spare + 1) * s.width * sizeof(T));
    for (Index n = 0; n < count; n++)
        for (Index z = 0, at = n * in.volume(); z < in.size[0]; z++)
            for (Index y = 0; y < in.size[1]; y++)
                for (Index x = 0; x < in.size[2]; x++, at++) {
                    const T* source = (const T*)in.values + in.inside(first + n, 0, z, y) + x;
                    T* __restrict target = inputs + at * in.channels;
                    const Index volume = in.volume(), whole = in.shape[0] * in.shape[1] * in.shape[2];
                    if (in.scale) {
                        const T* scale = (const T*)in.scale + in.outside(first + n, 0, z, y) + x;
                        for (Index c = 0; c < in.channels; c++) target[c] = source[c * volume] * scale[c * whole];
                    } else
                        for (Index c = 0; c < in.channels; c++) target[c] = source[c * volume];
                }
    for (Index t = 0; t < s.count; t++) {
        pairs.clear();
        for (Index n = 0; n < count; n++) list_pairs(in, out, s, s.taps + 6 * t, first + n, n, pairs);
        const Index real = pairs.size();
        pairs.insert(pairs.end(), 8, {0, int32_t(spare)});
        multiply_all<T, BYTES>(pairs, real, inputs, in.channels, (const T*)s.weights + t * in.channels * s.width, s.width, sums);
    }
    for (Index n = 0; n < count; n++)
        for (Index c = 0; c < out.channels; c++) {
            T* __restrict target = (T*)out.values + out.inside(first + n, c, 0, 0);
            for (Index at = 0, volume = out.volume(); at < volume; at++) target[at] = sums[(n * volume + at) * s.width + c];
        }
}

template <class T>
void convolve(const Machine& machine, const Windows& in, const Windows& out, const Taps& s) {
    const int threads = machine.threads_for(in.count * in.volume() * in.channels * s.count);
    const Index fitting = 200000 / ((in.volume() * in.channels + out.volume() * s.width) * sizeof(T));
    const Index group = std::max<Index>(1, std::min(fitting, in.count / (2 * threads)));
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (Index first = 0; first < in.count; first += group) {
        static thread_local std::vector<T> scratch;
        static thread_local std::vector<Pair> pairs;
        machine.run([&](auto bytes) INLINE_LAMBDA {
            convolve_group<T, bytes>(in, out, s, first, std::min(group, in.count - first), scratch, pairs);
        });
    }
}

extern "C" void convolve_channels32(Machine& m, Windows& in, Windows& out, Taps& s) { convolve<float>(m, in, out, s); }
extern "C" void convolve_channels64(Machine& m, Windows& in, Windows& out, Taps& s) { convolve<double>(m, in, out, s); }
