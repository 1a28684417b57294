// One build serves every x86-64 processor: a hot loop is compiled for each vector width and chosen when it runs.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <vector>

using Index = long long;  // as int64_t is on macOS, so that a mismatch with `long` fails on Linux too
static_assert(sizeof(Index) == 8);

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))

template <int BYTES>
using Width = std::integral_constant<int, BYTES>;

struct Machine {
    Index threads, widest;

    // Waking a thread costs more than this much work.
    int threads_for(Index work) const { return work < 30000 ? 1 : threads; }

#ifdef __x86_64__
    int vector_bytes() const {
        if (widest >= 64 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) return 64;
        return widest >= 32 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? 32 : 16;
    }
    // Calls `body(Width)`, which must be inlined, with the widest instructions at hand.
    template <class Body>
    void run(Body body) const {
        const int bytes = vector_bytes();
        bytes == 64 ? avx512(body) : bytes == 32 ? avx2(body) : body(Width<16>());
    }
    template <class Body>
    __attribute__((target("avx512f,avx512vl,avx512dq,fma"))) static void avx512(Body body) { body(Width<64>()); }
    template <class Body>
    __attribute__((target("avx2,fma"))) static void avx2(Body body) { body(Width<32>()); }
#else
    int vector_bytes() const { return 16; }
    template <class Body>
    void run(Body body) const { body(Width<16>()); }
#endif
};
