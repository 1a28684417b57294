// The dual ascent of bounds/lagrangian.py, which says why it is sound. Each lane of a vector is one problem.
#include "machine.h"

constexpr Index TILE = 8;

// One layer's weights as dense tiles, leaving out those that are zero.
struct Layer {
    Index start, count;
    const Index *first_tile, *column;  // for each band of TILE rows; for each tile
    const void* tiles;                 // [tiles, TILE rows, TILE columns]
};

struct Network {
    const Layer* layers;
    Index layer_count;
    const void *anchor, *noise, *slope, *inverse_gap;  // [variables]; `inverse_gap` is 0 for a free variable
    Index halfspaces;
    const Index *first_entry, *entry_column;
    const void *entry, *limit, *projection;  // `projection` has the layout of `entry`
};

struct Problems {
    Index domains, rows, conjuncts, width, steps, warm, rate_permille, rounding;
    const void *lower, *upper, *side;  // [variables, domains]; `side` may be null
    const void* weights;               // [problems, conjuncts, width]
    const double* offsets;             // [problems, conjuncts]
    double *best, *last;               // [problems]
    void *cost, *point, *inputs, *slopes, *splits, *halfspaces, *shares;  // [..., problems], or all null
};

#define LANES _Pragma("omp simd") for (int i = 0; i < N; i++)
#define EACH(j) _Pragma("GCC unroll 8") for (Index j = 0; j < TILE; j++)

template <class T, int BYTES>
struct Ascent {
    static constexpr int N = BYTES / sizeof(T);
    typedef T Vector __attribute__((vector_size(BYTES), may_alias));
    struct alignas(BYTES) Lanes {
        T at[N];
        INLINE T& operator[](int i) { return at[i]; }
        INLINE Vector& vector() { return *(Vector*)at; }
    };
    struct Moving {  // a multiplier, and Adam's memory of its gradient
        Lanes value, mean, size;
        INLINE T direction(int i, T gradient, T fresh) {
            mean[i] += (T(0.5) + T(0.5) * fresh) * (gradient - mean[i]);
            size[i] += (T(0.2) + T(0.8) * fresh) * (std::abs(gradient) - size[i]);
            return mean[i] / (size[i] + std::numeric_limits<T>::min());
        }
    };
    struct Variable {
        Lanes chord_rate, flat_rate, rate_per_slope, low_base, high_base, rate, input;
        Moving slope;
    };

    const Network& net;
    const Problems& job;
    const Index width, problems, layer_count;
    const T *anchor = (const T*)net.anchor, *noise = (const T*)net.noise, *inverse_gap = (const T*)net.inverse_gap;
    const T *entry = (const T*)net.entry, *limit = (const T*)net.limit;
    Variable* variable;
    Lanes *cost, *point, *pull, *side, *weights, *unit, *values;
    Moving *split, *halfspace, *share;
    bool* live;  // for each band of rows: some lane has a cost or a split there
    Index first, lanes;

    INLINE Ascent(const Network& net, const Problems& job, std::vector<char>& memory)
        : net(net), job(job), width(job.width), problems(job.domains * job.rows),
          layer_count(std::count_if(net.layers, net.layers + net.layer_count, [&](auto& l) { return l.start < job.width; })) {
        for (uintptr_t base : {uintptr_t(0), uintptr_t(1)}) {  // first to measure, then to hand out
            uintptr_t next = base ? (uintptr_t(memory.data()) + 63) / 64 * 64 : 0;
            auto take = [&](auto*& array, Index count) {
                array = (std::remove_reference_t<decltype(array)>)next;
                next += count * sizeof(*array);
            };
            take(cost, width + TILE), take(point, width + TILE), take(pull, width + TILE), take(variable, width);
            take(side, job.side ? width : 0), take(split, job.side ? width : 0), take(weights, job.conjuncts * width);
            take(unit, net.halfspaces), take(halfspace, net.halfspaces);
            take(values, job.conjuncts), take(share, job.conjuncts), take(live, width);
            if (!base) memory.resize(std::max<size_t>(memory.size(), next + 64));
        }
    }

    INLINE static T positive(T x) { return x > 0 ? x : 0; }
    INLINE static T step_at_zero(T x) { return x > 0 ? 1 : 0; }
    INLINE Index problem(int i) const { return first + std::min<Index>(i, lanes - 1); }

    INLINE void fetch(Moving& to, const void* from, Index row, const Lanes& otherwise) {
        to = {otherwise, {}, {}};
        if (job.warm)
            for (int i = 0; i < N; i++) to.value[i] = ((const T*)from)[row * problems + problem(i)];
    }

    INLINE void store(Lanes& from, void* to, Index row) { std::copy_n(from.at, lanes, (T*)to + row * problems + first); }

    INLINE void load() {
        Index domain[N];
        for (int i = 0; i < N; i++) domain[i] = problem(i) / job.rows;
        auto spread = [&](const void* table, Index v) INLINE_LAMBDA {
            Lanes out;
            const T* row = (const T*)table + v * job.domains;
            if (domain[0] == domain[N - 1])
                LANES out[i] = row[domain[0]];
            else
                for (int i = 0; i < N; i++) out[i] = row[domain[i]];
            return out;
        };
        for (Index v = 0; v < width; v++) {
            Lanes lower = spread(job.lower, v), upper = spread(job.upper, v), chord = {};
            Variable& x = variable[v];
            const T scale = inverse_gap[v], slope = ((const T*)net.slope)[v];
            x.input = {};
            if (scale == 0)
                x.low_base = lower, x.high_base = upper;
            else
                LANES {
                    const T below = -positive(-lower[i]), above = positive(upper[i]), span = above - below;
                    const T unstable = step_at_zero(-below) * step_at_zero(above);
                    chord[i] = above / (span + (1 - step_at_zero(span)));
                    x.chord_rate[i] = (chord[i] - slope) * scale;
                    x.flat_rate[i] = (chord[i] * (1 - unstable) - slope) * scale;
                    x.rate_per_slope[i] = unstable * scale;
                    x.low_base[i] = -1;
                    x.high_base[i] = -chord[i] * below * scale - 1;
                }
            fetch(x.slope, job.slopes, v, chord);
            if (job.side) side[v] = spread(job.side, v), fetch(split[v], job.splits, v, {});
        }
        for (Index h = 0; h < net.halfspaces; h++) fetch(halfspace[h], job.halfspaces, h, {});
        for (Index k = 0; k < job.conjuncts; k++) {
            Lanes even;
            LANES even[i] = T(1) / job.conjuncts;
            fetch(share[k], job.shares, k, even);
            const T* rows[N];
            for (int i = 0; i < N; i++) rows[i] = (const T*)job.weights + (problem(i) * job.conjuncts + k) * width;
            for (Index v = 0; v < width; v++)
                for (int i = 0; i < N; i++) weights[k * width + v][i] = rows[i][v];
        }
        for (Index v = width; v < width + TILE; v++) cost[v] = point[v] = pull[v] = {};
    }

    INLINE static bool any(Lanes& x) {
        int found = 0;
#pragma omp simd reduction(| : found)
        for (int i = 0; i < N; i++) found |= x[i] != 0;
        return found;
    }

    INLINE void pull_back(const Layer& layer, Index band) {
        const Index row = layer.start + band * TILE, rows = std::min(TILE, layer.count - band * TILE);
        Lanes pulls[TILE], pulling = {}, costly = {};
        EACH(r) pulls[r].vector() = Vector{};
        for (Index r = 0; r < rows; r++) {
            Variable& x = variable[row + r];
            Lanes& c = cost[row + r];
            LANES {
                const T under = x.flat_rate[i] + x.rate_per_slope[i] * x.slope.value[i], over = x.chord_rate[i];
                x.rate[i] = c[i] < 0 ? over : under;
                pulls[r][i] = c[i] * x.rate[i];
            }
            if (job.side) LANES {
                pulls[r][i] -= split[row + r].value[i] * side[row + r][i];
                costly[i] += std::abs(side[row + r][i]);
            }
            LANES pulling[i] += std::abs(pulls[r][i]), costly[i] += std::abs(c[i]);
            pull[row + r] = pulls[r];
        }
        live[row] = any(costly);
        if (!any(pulling)) return;
        Vector p[TILE];
        EACH(r) p[r] = pulls[r].vector();
        for (Index t = layer.first_tile[band]; t < layer.first_tile[band + 1]; t++) {
            const T* tile = (const T*)layer.tiles + t * TILE * TILE;
            Lanes* target = cost + layer.column[t];
            Vector sum[TILE];
            EACH(c) sum[c] = target[c].vector();
            EACH(r) EACH(c) sum[c] += tile[r * TILE + c] * p[r];
            EACH(c) target[c].vector() = sum[c];
        }
    }

    INLINE void backward(double* total) {
        LANES total[i] = 0;
        for (Index k = 0; k < job.conjuncts; k++) {
            for (int i = 0; i < N; i++) total[i] += share[k].value[i] * job.offsets[problem(i) * job.conjuncts + k];
            for (Index v = 0; v < width; v++)
                cost[v].vector() = (k ? cost[v].vector() : Vector{}) + share[k].value.vector() * weights[k * width + v].vector();
        }
        for (const Layer* layer = net.layers + layer_count; layer-- > net.layers;)
            for (Index band = 0; band * TILE < layer->count; band++) pull_back(*layer, band);
        Lanes sum = {}, size = {};
        for (Index h = 0; h < net.halfspaces; h++) {
            Lanes& y = halfspace[h].value;
            LANES total[i] -= y[i] * limit[h], size[i] += y[i] * std::abs(limit[h]);
            for (Index e = net.first_entry[h]; e < net.first_entry[h + 1]; e++)
                cost[net.entry_column[e]].vector() += entry[e] * y.vector();
        }
        for (Index v = 0; v < width; v++) {
            LANES {
                const T low = variable[v].low_base[i], high = variable[v].high_base[i];
                point[v][i] = cost[v][i] < 0 ? high : low;
                sum[i] += cost[v][i] * point[v][i], size[i] += std::abs(cost[v][i]);
            }
            if (inverse_gap[v] != 0) LANES sum[i] += pull[v][i] * anchor[v] - std::abs(pull[v][i]) * noise[v];
            if (v % 32 == 31 || v == width - 1) LANES total[i] += sum[i], sum[i] = 0;
        }
        LANES total[i] -= job.rounding * std::numeric_limits<T>::epsilon() * size[i];
    }

    INLINE void forward() {
        for (const Layer* layer = net.layers; layer < net.layers + layer_count; layer++)
            for (Index band = 0, row = layer->start; band * TILE < layer->count; band++, row += TILE) {
                if (!live[row]) continue;
                Vector sum[TILE] = {};
                for (Index t = layer->first_tile[band]; t < layer->first_tile[band + 1]; t++) {
                    const T* tile = (const T*)layer->tiles + t * TILE * TILE;
                    Lanes* source = point + layer->column[t];
                    EACH(c) EACH(r) sum[r] += tile[r * TILE + c] * source[c].vector();
                }
                Lanes sums[TILE];
                EACH(r) sums[r].vector() = sum[r];
                for (Index v = row; v < std::min(row + TILE, layer->start + layer->count); v++) LANES {
                    const T stray = (pull[v][i] < 0 ? noise[v] : 0) - (pull[v][i] > 0 ? noise[v] : 0);
                    variable[v].input[i] = sums[v - row][i] + anchor[v] + stray;
                    point[v][i] += variable[v].rate[i] * variable[v].input[i];
                }
            }
    }

    INLINE void ascend(T rate, T fresh) {
        Lanes typical = {};
        if (job.side)
            for (Index v = 0; v < width; v++) LANES typical[i] += std::abs(cost[v][i]) * (inverse_gap[v] / width);
        for (Index v = 0; v < width; v++) {
            if (inverse_gap[v] == 0) continue;
            Variable& x = variable[v];
            LANES {
                const T step = x.slope.direction(i, positive(cost[v][i]) * x.input[i], fresh);
                x.slope.value[i] = 1 - positive(1 - positive(x.slope.value[i] + rate * step));
            }
            if (job.side && any(side[v])) LANES {
                const T scale = std::abs(cost[v][i]) * inverse_gap[v] + typical[i] + split[v].value[i];
                const T step = split[v].direction(i, -side[v][i] * x.input[i], fresh);
                split[v].value[i] = positive(split[v].value[i] + rate / 2 * scale * step);
            }
        }
        for (Index h = 0; h < net.halfspaces; h++) ascend_halfspace(h, rate, fresh);
        if (job.conjuncts > 1) ascend_shares(rate, fresh);
    }

    INLINE void ascend_halfspace(Index h, T rate, T fresh) {
        Lanes excess = {}, overlap = {};
        for (Index e = net.first_entry[h]; e < net.first_entry[h + 1]; e++) {
            excess.vector() += entry[e] * point[net.entry_column[e]].vector();
            if (fresh) LANES overlap[i] += ((const T*)net.projection)[e] * std::abs(cost[net.entry_column[e]][i]);
        }
        if (fresh) unit[h] = overlap;
        Moving& y = halfspace[h];
        LANES y.value[i] = positive(y.value[i] + rate / 2 * unit[h][i] * y.direction(i, excess[i] - limit[h], fresh));
    }

    INLINE void ascend_shares(T rate, T fresh) {
        Lanes mean = {}, sum = {};
        for (Index k = 0; k < job.conjuncts; k++) {
            for (int i = 0; i < N; i++) values[k][i] = job.offsets[problem(i) * job.conjuncts + k];
            for (Index v = 0; v < width; v++) values[k].vector() += weights[k * width + v].vector() * point[v].vector();
            mean.vector() += values[k].vector() * share[k].value.vector();
        }
        for (Index k = 0; k < job.conjuncts; k++) LANES {
            const T step = share[k].direction(i, values[k][i] - mean[i], fresh);
            sum[i] += share[k].value[i] = positive(share[k].value[i] + rate / 2 * step) + T(1e-9);
        }
        for (Index k = 0; k < job.conjuncts; k++) LANES share[k].value[i] /= sum[i];
    }

    INLINE void solve(Index from) {
        first = from, lanes = std::min<Index>(N, problems - from);
        load();
        double best[N], last[N];
        for (Index step = 0;; step++) {
            backward(last);
            for (int i = 0; i < N; i++) best[i] = step ? std::fmax(best[i], last[i]) : last[i];
            const bool done = step == job.steps || std::all_of(best, best + N, [](double bound) { return bound > 0; });
            if (!done || job.cost) forward();
            if (done) break;
            ascend(job.rate_permille * T(1e-3) * (1 - T(0.9) * step / job.steps), step == 0);
        }
        std::copy_n(best, lanes, job.best + first), std::copy_n(last, lanes, job.last + first);
        if (!job.cost) return;
        for (Index v = 0; v < width; v++) {
            store(cost[v], job.cost, v), store(point[v], job.point, v), store(variable[v].input, job.inputs, v);
            store(variable[v].slope.value, job.slopes, v);
            if (job.side) store(split[v].value, job.splits, v);
        }
        for (Index h = 0; h < net.halfspaces; h++) store(halfspace[h].value, job.halfspaces, h);
        for (Index k = 0; k < job.conjuncts; k++) store(share[k].value, job.shares, k);
    }
};

template <class T>
void minimise(const Machine& machine, const Network& net, const Problems& job) {
    const Index problems = job.domains * job.rows, lanes = machine.vector_bytes() / sizeof(T);
#pragma omp parallel for schedule(dynamic) num_threads(problems > lanes ? machine.threads : 1)
    for (Index first = 0; first < problems; first += lanes) {
        static thread_local std::vector<char> memory;
        machine.run([&](auto bytes) INLINE_LAMBDA { Ascent<T, bytes>(net, job, memory).solve(first); });
    }
}

extern "C" void minimise32(Machine& machine, Network& net, Problems& job) { minimise<float>(machine, net, job); }
extern "C" void minimise64(Machine& machine, Network& net, Problems& job) { minimise<double>(machine, net, job); }
