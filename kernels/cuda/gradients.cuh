/* Reading a gradient by groups. */
#pragma once

#include "kernels/cuda/groups.cuh"

struct packed_gradient {
    packed values, accumulated;
};

VEC_INLINE bool is_all_fp32(const gradient &source) {
    return !source.values || source.dtype == DTYPE_F32;
}

VEC_INLINE packed_gradient load_gradient_group(const gradient &source, place at) {
    return {load_group(source.values, source.values ? dtype_size(source.dtype) : 0, at),
            load_group(source.accumulated, source.accumulated ? sizeof(float) : 0, at)};
}

/* A gradient's format, and which of its buffers it has, as constants. */
template <typename Format, bool Values, bool Accumulated> struct gradient_kind {
    static constexpr bool all_fp32 = Format::type == DTYPE_F32;
    static constexpr size_t value_size = Values ? sizeof(typename Format::element) : 0;
    static constexpr size_t accumulated_size = Accumulated ? sizeof(float) : 0;

    VEC_INLINE packed_gradient load(const gradient &source, place at) {
        return {load_group(source.values, value_size, at),
                load_group(source.accumulated, accumulated_size, at)};
    }

    VEC_INLINE unpacked<float> decode(const packed_gradient &group, float unscale) {
        const auto values = unpack<typename Format::element>(group.values);
        const auto accumulated = unpack<float>(group.accumulated);
        const gradient held = {Values ? values.at : nullptr, Accumulated ? accumulated.at : nullptr,
                               Format::type, unscale};
        unpacked<float> decoded;
        UNROLLED(i, GROUP) decoded.at[i] = load_gradient(Format::type, &held, i);
        return decoded;
    }
};

/* Calls `function` with the kind of `source`. */
template <typename Function> VEC_INLINE void with_kind(const gradient &source, Function function) {
    if (!source.values)
        return function(gradient_kind<format<DTYPE_F32, float, float>, false, true>());
    with_format(source.dtype, [&](auto values) {
        if (source.accumulated)
            function(gradient_kind<decltype(values), true, true>());
        else
            function(gradient_kind<decltype(values), true, false>());
    });
}

VEC_INLINE unpacked<float> decode_gradient(const gradient &source, const packed_gradient &group) {
    unpacked<float> decoded;
    with_kind(source, [&](auto kind) { decoded = kind.decode(group, source.unscale); });
    return decoded;
}
