// Sums and lookups on blocks of windows. star/portable.py states what each one computes.
#include "windows.h"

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

template <class T>
void add_into(const Machine& machine, const Windows& out, const Windows& in, const Index* slots) {
#pragma omp parallel for collapse(2) num_threads(machine.threads_for(in.count * in.channels * in.volume()))
    for (Index n = 0; n < in.count; n++)
        for (Index c = 0; c < in.channels; c++) {
            Index shift[3], from[3], to[3];
            for (int a = 0; a < 3; a++) {
                shift[a] = in.origins[3 * n + a] - out.origins[3 * slots[n] + a];
                from[a] = std::max<Index>(0, -shift[a]), to[a] = std::min(in.size[a], out.size[a] - shift[a]);
            }
            for (Index z = from[0]; z < to[0]; z++)
                for (Index y = from[1]; y < to[1]; y++) {
                    const T* source = (const T*)in.values + in.inside(n, c, z, y);
                    const T* scale = in.scale ? (const T*)in.scale + in.outside(n, c, z, y) : nullptr;
                    T* __restrict target = (T*)out.values + out.inside(slots[n], c, z + shift[0], y + shift[1]) + shift[2];
                    if (scale)
                        for (Index x = from[2]; x < to[2]; x++) target[x] += source[x] * scale[x];
                    else
                        for (Index x = from[2]; x < to[2]; x++) target[x] += source[x];
                }
        }
}

template <class T>
void read_rows(const Machine& machine, const Windows& in, const Index* variables, const Index* neurons, Index count,
               T* rows, Index width) {
#pragma omp parallel for num_threads(machine.threads_for(4 * count * in.count))
    for (Index m = 0; m < count; m++) {
        const Index* at = neurons + 4 * m;
        for (Index n = 0; n < in.count; n++) {
            const Index* origin = in.origins + 3 * n;
            const uint64_t z = at[1] - origin[0], y = at[2] - origin[1], x = at[3] - origin[2];
            if (z < uint64_t(in.size[0]) && y < uint64_t(in.size[1]) && x < uint64_t(in.size[2]))
                rows[m * width + variables[n]] = ((const T*)in.values)[in.inside(n, at[0], z, y) + x];
        }
    }
}

// Most of a window lies on inactive ReLUs, so it pays to pass over zeros.
template <class T>
INLINE void multiply_window(const Windows& in, Index n, const T* matrix, T* __restrict out, Index width) {
    std::fill_n(out, width, T(0));
    for (Index c = 0; c < in.channels; c++)
        for (Index z = 0; z < in.size[0]; z++)
            for (Index y = 0; y < in.size[1]; y++)
                for (Index x = 0, from = in.inside(n, c, z, y), at = in.outside(n, c, z, y); x < in.size[2]; x++) {
                    const T value = ((const T*)in.values)[from + x] * (in.scale ? ((const T*)in.scale)[at + x] : T(1));
                    if (value == 0) continue;
                    const T* row = matrix + (at + x) * width;
                    for (Index j = 0; j < width; j++) out[j] += value * row[j];
                }
}

template <class T>
void multiply_windows(const Machine& machine, const Windows& in, const T* matrix, T* out, Index width) {
#pragma omp parallel for num_threads(machine.threads_for(in.count * in.channels * in.volume()))
    for (Index n = 0; n < in.count; n++)
        machine.run([&](auto) INLINE_LAMBDA { multiply_window<T>(in, n, matrix, out + n * width, width); });
}

template <class T>
INLINE void cross_lines_of(const Windows& in, const T* lines, T* out, double* sums, Index first, Index last) {
    const Index entries = in.channels * in.volume(), whole = in.channels * in.shape[0] * in.shape[1] * in.shape[2];
    std::vector<T> copy(4 * entries);  // of the lines under one window, which neighbouring rows tend to share
    for (Index n = first; n < last; n++) {
        if (n == first || !std::equal(in.origins + 3 * n, in.origins + 3 * n + 3, in.origins + 3 * n - 3))
            for (Index k = 0; k < 4; k++)
                for (Index c = 0; c < in.channels; c++)
                    for (Index z = 0; z < in.size[0]; z++)
                        for (Index y = 0; y < in.size[1]; y++) {
                            const T* source = lines + k * whole + in.outside(n, c, z, y);
                            std::copy_n(source, in.size[2], &copy[k * entries + in.inside(0, c, z, y)]);
                        }
        const T *source = (const T*)in.values + n * entries, *line = copy.data();
        double total = 0, size = 0;
#pragma omp simd reduction(+ : total, size)
        for (Index i = 0; i < entries; i++) {
            const T up = source[i] < 0 ? 0 : source[i], down = source[i] - up;
            const T height = up * line[entries + i] + down * line[3 * entries + i];
            out[n * entries + i] = up * line[i] + down * line[2 * entries + i];
            total += height, size += std::abs(height);
        }
        sums[n] = total, sums[in.count + n] = size;
    }
}

template <class T>
void cross_lines(const Machine& machine, const Windows& in, const T* lines, T* out, double* sums) {
    const int threads = machine.threads_for(in.count * in.channels * in.volume());
#pragma omp parallel for num_threads(threads)
    for (Index t = 0; t < threads; t++)
        machine.run([&](auto) INLINE_LAMBDA {
            cross_lines_of<T>(in, lines, out, sums, in.count * t / threads, in.count * (t + 1) / threads);
        });
}

#define EXPORT(T, BITS)                                                                                              \
    extern "C" void add_magnitudes##BITS(Machine& m, Windows& in, double* radius, uint8_t* alive) {                  \
        add_magnitudes<T>(m, in, radius, alive);                                                                     \
    }                                                                                                                \
    extern "C" void add_into##BITS(Machine& m, Windows& out, Windows& in, Index* slots) { add_into<T>(m, out, in, slots); } \
    extern "C" void multiply##BITS(Machine& m, Windows& in, T* matrix, T* out, Index width) {                        \
        multiply_windows<T>(m, in, matrix, out, width);                                                              \
    }                                                                                                                \
    extern "C" void cross_lines##BITS(Machine& m, Windows& in, T* lines, T* out, double* sums) {                     \
        cross_lines<T>(m, in, lines, out, sums);                                                                     \
    }                                                                                                                \
    extern "C" void read_rows##BITS(Machine& m, Windows& in, Index* variables, Index* neurons, Index count, T* rows, \
                                    Index width) {                                                                   \
        read_rows<T>(m, in, variables, neurons, count, rows, width);                                                 \
    }
EXPORT(float, 32)
EXPORT(double, 64)
