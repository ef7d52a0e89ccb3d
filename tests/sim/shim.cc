/* Enough of CUDA C++ for the host's compiler to build the kernels as they are. */
#include <algorithm>
#include <math.h>
#include <string.h>

extern "C" {
#include "tests/sim/grid.h"
}

#define __global__
#define __device__
#define __host__
#define __shared__ static /* one block runs at a time */
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)

#define threadIdx (coordinates.thread)
#define blockIdx (coordinates.block)
#define blockDim (coordinates.block_size)
#define gridDim (coordinates.grid_size)

using std::max;
using std::min;

struct alignas(8) uint2 {
    unsigned x, y;
};
struct alignas(16) uint4 {
    unsigned x, y, z, w;
};
struct alignas(16) float4 {
    float x, y, z, w;
};

inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

template <typename T> __forceinline__ T __ldg(const T *address) { return *address; }
template <typename T> __forceinline__ T __ldcs(const T *address) { return *address; }
template <typename T> __forceinline__ void __stcs(T *address, T value) { *address = value; }

/* The low bytes of `from`, padded with zeros. */
template <typename To, typename From> __forceinline__ To bits_as(From from) {
    To to = 0;
    memcpy(&to, &from, min(sizeof to, sizeof from));
    return to;
}

inline unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return bits_as<float>(x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs((int)x); }

/* Threads take turns, so every step is atomic. */
template <typename T> T replace(T *address, T value) {
    std::swap(*address, value);
    return value;
}

template <typename T> T atomicAdd(T *address, T value) {
    return replace(address, *address + value);
}
template <typename T> T atomicOr(T *address, T value) { return replace(address, *address | value); }
template <typename T> T atomicMax(T *address, T value) {
    return replace(address, max(*address, value));
}

inline unsigned own_lane() { return threadIdx.x % WARP_LANES; }

inline void __syncthreads() { block_barrier(); }
inline void __syncwarp(unsigned mask = ~0U) { warp_exchange(mask, 0, own_lane()); }

template <typename T> T shuffle(unsigned mask, T value, unsigned source) {
    return bits_as<T>(warp_exchange(mask, bits_as<uint64_t>(value), source));
}

template <typename T> T __shfl_sync(unsigned mask, T value, int lane, unsigned width = WARP_LANES) {
    return shuffle(mask, value, own_lane() / width * width + lane % width);
}

template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, unsigned width = WARP_LANES) {
    const unsigned lane = own_lane();
    return shuffle(mask, value, lane % width + delta < width ? lane + delta : lane);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int flips, unsigned width = WARP_LANES) {
    const unsigned lane = own_lane();
    const unsigned other = lane ^ flips;
    return shuffle(mask, value, other / width <= lane / width ? other : lane);
}

#include "kernels/cuda/kernels.cu"

template <typename Argument, void Function(Argument)> static void run(const void *argument) {
    Function(*static_cast<const Argument *>(argument));
}

#define ROW(function, Argument) {#function, sizeof(Argument), run<Argument, function>},
#define UPDATE_ROW(name, body)                                                                     \
    ROW(gradd_update_##name, cuda_pass) ROW(gradd_update_small_##name, cuda_pass)

/* clang-format off */
const kernel kernels[] = {
    FOR_EACH_RULE(UPDATE_ROW)
    ROW(gradd_accumulate, cuda_pass)
    ROW(gradd_sum_squares, cuda_pass)
    ROW(gradd_sift_measure, cuda_sifting)
    ROW(gradd_sift_split, cuda_sifting)
    ROW(gradd_fingerprint, cuda_ranges)
    ROW(gradd_stage, cuda_staging)
    ROW(gradd_encode, coding)
    ROW(gradd_decode, coding)
    ROW(gradd_matrix_norm, cuda_matrix)
    ROW(gradd_matrix_pad, cuda_matrix)
    ROW(gradd_matrix_unpad, cuda_matrix)
    ROW(gradd_payload_mark, cuda_encoding)
    ROW(gradd_payload_measure, cuda_encoding)
    ROW(gradd_payload_place, cuda_encoding)
    ROW(gradd_payload_write, cuda_encoding)
    ROW(gradd_payload_walk, cuda_decoding)
    ROW(gradd_payload_check, cuda_decoding)
    ROW(gradd_payload_read, cuda_decoding)
    {},
};
/* clang-format on */
