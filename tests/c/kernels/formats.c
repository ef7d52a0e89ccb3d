#include "tests/c/kernels/formats.h"

#include <math.h>

union word {
    float value;
    uint32_t bits;
};

uint32_t float_bits(float value) { return (union word){.value = value}.bits; }
float bits_float(uint32_t bits) { return (union word){.bits = bits}.value; }

struct format {
    int fraction_bits;
    int min_exponent; /* of normal numbers */
    int infinity;     /* its bits */
    double (*to_integer)(double);
};

static const struct format formats[DTYPE_COUNT] = {
    [DTYPE_BF16] = {7, -126, 0x7f80, round},
    [DTYPE_F16] = {10, -14, 0x7c00, rint},
};

static float decode(const struct format *format, uint16_t bits) {
    const int one = 1 << format->fraction_bits;
    const int rest = bits & 0x7fff;
    float magnitude;
    if (rest >= format->infinity)
        magnitude = rest == format->infinity ? INFINITY : NAN;
    else if (rest < one)
        magnitude = ldexpf((float)rest, format->min_exponent - format->fraction_bits);
    else
        magnitude = ldexpf((float)(one + rest % one),
                           rest / one - 1 + format->min_exponent - format->fraction_bits);
    return bits & 0x8000 ? -magnitude : magnitude;
}

static uint16_t encode(const struct format *format, float value) {
    const int one = 1 << format->fraction_bits;
    const int sign = signbit(value) ? 0x8000 : 0;
    if (!isfinite(value))
        return (uint16_t)(sign | format->infinity | (isnan(value) ? one / 2 : 0));
    const int exponent = ilogbf(fmaxf(fabsf(value), ldexpf(1, format->min_exponent)));
    const int units =
        (int)format->to_integer(ldexp(fabs((double)value), format->fraction_bits - exponent));
    const int rest = (exponent - format->min_exponent) * one + units;
    return (uint16_t)(sign | (rest < format->infinity ? rest : format->infinity));
}

float element_get(enum dtype dtype, const void *array, size_t i) {
    if (dtype == DTYPE_F32)
        return ((const float *)array)[i];
    return decode(&formats[dtype], ((const uint16_t *)array)[i]);
}

void element_set(enum dtype dtype, void *array, size_t i, float value) {
    if (dtype == DTYPE_F32)
        ((float *)array)[i] = value;
    else
        ((uint16_t *)array)[i] = encode(&formats[dtype], value);
}

float rounded_to(enum dtype dtype, float value) {
    return dtype == DTYPE_F32 ? value : decode(&formats[dtype], encode(&formats[dtype], value));
}
