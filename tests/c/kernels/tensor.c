#include "tests/c/kernels/tensor.h"

#include <stdio.h>
#include <stdlib.h>

#include "tests/c/kernels/formats.h"

struct tensor_spec with_combination(struct tensor_spec spec, unsigned combination) {
    spec.dtype = combination % DTYPE_COUNT;
    spec.gradient_dtype = combination / DTYPE_COUNT % DTYPE_COUNT;
    spec.source = combination / DTYPE_COUNT / DTYPE_COUNT % SOURCE_COUNT;
    return spec;
}

const char *spec_label(const struct tensor_spec *spec) {
    static const char *const dtypes[DTYPE_COUNT] = {"fp32", "bf16", "fp16"};
    static const char *const sources[SOURCE_COUNT] = {"values", "accumulated", "both"};
    static const char *const mixes[MIX_COUNT] = {"ordinary", "tiny", "wild"};
    static char label[384];
    (void)snprintf(label, sizeof label, "%s weights=%s gradient=%s,%s state=%s mix=%s count=%zu",
                   recipe_label(spec->recipe), dtypes[spec->dtype], dtypes[spec->gradient_dtype],
                   sources[spec->source], state_format_name(spec->format), mixes[spec->mix],
                   spec->count);
    return label;
}

static void *advance(void *buffer, size_t elements, size_t size) {
    return buffer ? (char *)buffer + elements * size : NULL;
}

static void *buffer_new(const struct tensor_spec *spec, size_t size) {
    if (size == 0)
        return NULL;
    void *block = calloc(spec->misalignment + spec->count, size);
    if (!block)
        abort();
    return advance(block, spec->misalignment, size);
}

static void buffer_free(const struct tensor_spec *spec, void *buffer, size_t size) {
    if (buffer)
        free((char *)buffer - spec->misalignment * size);
}

static void fill(struct tensor *t, enum dtype dtype, void *buffer) {
    if (buffer)
        random_fill(&t->random, t->spec.mix, dtype, buffer, t->spec.count);
}

static void add_slots(struct tensor *t) {
    const unsigned needed = t->rule->slots_needed(t->hypers.value);
    const float initial = t->rule->initial_state ? t->rule->initial_state(t->hypers.value) : 0;
    for (unsigned s = 0; s < RULE_MAX_SLOTS; s++) {
        if (!(needed >> s & 1))
            continue;
        t->slots[s] = buffer_new(&t->spec, sizeof(float));
        for (size_t i = 0; i < t->spec.count; i++)
            t->slots[s][i] = initial;
    }
}

static void scramble_state(struct tensor *t) {
    fill(t, t->spec.dtype == DTYPE_BF16 ? DTYPE_BF16 : DTYPE_F32, t->master);
    for (unsigned s = 0; s < RULE_MAX_SLOTS; s++) {
        fill(t, DTYPE_F32, t->slots[s]);
        /* A negative sum of squares gives NaN, which would hide what else happened there. */
        for (size_t i = 0; t->slots[s] && i < t->spec.count; i++)
            if (random_below(&t->random, 8) > 0)
                t->slots[s][i] = bits_float(float_bits(t->slots[s][i]) & 0x7fffffffU);
    }
}

size_t tensor_blocks(const struct tensor *t) {
    return (t->spec.count + STATE_BLOCK - 1) / STATE_BLOCK;
}

/* Replaces a slot of floats. */
static void shrink_slot(struct tensor *t, unsigned s) {
    t->small[s] = buffer_new(&t->spec, state_size(t->spec.format));
    if (t->spec.format == STATE_BF16) {
        for (size_t i = 0; i < t->spec.count; i++)
            ((uint16_t *)t->small[s])[i] = (uint16_t)(float_bits(t->slots[s][i]) >> 16);
    } else {
        if (!(t->scales[s] = malloc(tensor_blocks(t))))
            abort();
        state_encode(t->rule->squares >> s & 1, t->slots[s], t->spec.count, t->small[s],
                     t->scales[s]);
        /* A client may write any scale, even one that no encoding gives. */
        for (size_t i = 0; t->spec.mix == MIX_WILD && i < tensor_blocks(t); i++)
            if (random_below(&t->random, 2))
                t->scales[s][i] = (uint8_t)random_below(&t->random, 256);
    }
    buffer_free(&t->spec, t->slots[s], sizeof(float));
    t->slots[s] = NULL;
}

struct tensor tensor_new(struct tensor_spec spec) {
    struct tensor t = {
        .spec = spec,
        .rule = rule_find(spec.recipe->rule),
        .hypers = recipe_hypers(spec.recipe),
        .random = spec.seed,
        .weights = buffer_new(&spec, dtype_size(spec.dtype)),
        .master = buffer_new(&spec, master_size(spec.dtype)),
        .sum = buffer_new(&spec, sizeof(float)),
        .unscale = 1,
        .factor = 1,
    };
    if (spec.source != SOURCE_ACCUMULATED)
        t.values = buffer_new(&spec, dtype_size(spec.gradient_dtype));
    if (spec.source != SOURCE_VALUES)
        t.accumulated = buffer_new(&spec, sizeof(float));
    add_slots(&t);
    fill(&t, spec.dtype, t.weights);
    if (spec.mix != MIX_ORDINARY)
        scramble_state(&t);
    for (unsigned s = 0; s < RULE_MAX_SLOTS; s++)
        if (t.slots[s] && spec.format != STATE_FP32)
            shrink_slot(&t, s);
    tensor_next_gradient(&t);
    return t;
}

void tensor_free(struct tensor *t) {
    buffer_free(&t->spec, t->weights, dtype_size(t->spec.dtype));
    buffer_free(&t->spec, t->master, master_size(t->spec.dtype));
    buffer_free(&t->spec, t->values, dtype_size(t->spec.gradient_dtype));
    buffer_free(&t->spec, t->accumulated, sizeof(float));
    buffer_free(&t->spec, t->sum, sizeof(float));
    for (unsigned s = 0; s < RULE_MAX_SLOTS; s++) {
        buffer_free(&t->spec, t->slots[s], sizeof(float));
        buffer_free(&t->spec, t->small[s], state_size(t->spec.format));
        free(t->scales[s]);
    }
}

void tensor_next_gradient(struct tensor *t) {
    fill(t, t->spec.gradient_dtype, t->values);
    fill(t, DTYPE_F32, t->accumulated);
}

struct gradient tensor_gradient(const struct tensor *t, size_t begin) {
    return (struct gradient){
        .values = advance(t->values, begin, dtype_size(t->spec.gradient_dtype)),
        .accumulated = advance(t->accumulated, begin, sizeof(float)),
        .dtype = t->spec.gradient_dtype,
        .unscale = t->unscale,
    };
}

void tensor_update_range(struct tensor *t, enum isa isa, uint64_t step, size_t begin, size_t end) {
    struct update update = {
        .weights = advance(t->weights, begin, dtype_size(t->spec.dtype)),
        .master = advance(t->master, begin, master_size(t->spec.dtype)),
        .dtype = t->spec.dtype,
        .format = t->spec.format,
        .noise_key = kernel_noise_key(t->spec.seed, step, 0),
        .first = begin,
        .gradient = tensor_gradient(t, begin),
        .factor = t->factor,
        .coefficients = rule_prepare(t->rule, &t->hypers, step),
    };
    for (unsigned s = 0; s < RULE_MAX_SLOTS; s++) {
        update.slots[s] =
            advance(t->slots[s] ? t->slots[s] : t->small[s], begin, state_size(t->spec.format));
        update.scales[s] = advance(t->scales[s], begin / STATE_BLOCK, 1);
    }
    kernel_update(isa, t->rule, &update, end - begin);
}

void tensor_update(struct tensor *t, enum isa isa, uint64_t step) {
    tensor_update_range(t, isa, step, 0, t->spec.count);
}

float tensor_master(const struct tensor *t, size_t i) {
    if (t->spec.dtype != DTYPE_BF16)
        return ((const float *)(t->master ? t->master : t->weights))[i];
    const uint32_t weight = (uint32_t)((const uint16_t *)t->weights)[i] << 16;
    const int64_t magnitude = (int64_t)(weight & 0x7fffffffU) + ((const int16_t *)t->master)[i];
    return bits_float((weight & 0x80000000U) | (uint32_t)magnitude);
}

/* FNV-1a, in which no change to a single byte goes unseen. */
static uint64_t mix_in(uint64_t hash, const void *buffer, size_t size, size_t begin, size_t end) {
    for (size_t i = begin * size; buffer && i < end * size; i++)
        hash = (hash ^ ((const unsigned char *)buffer)[i]) * 0x100000001b3U;
    return hash;
}

uint64_t tensor_hash(const struct tensor *t, size_t begin, size_t end) {
    uint64_t hash = 0xcbf29ce484222325U;
    hash = mix_in(hash, t->weights, dtype_size(t->spec.dtype), begin, end);
    hash = mix_in(hash, t->master, master_size(t->spec.dtype), begin, end);
    hash = mix_in(hash, t->values, dtype_size(t->spec.gradient_dtype), begin, end);
    hash = mix_in(hash, t->accumulated, sizeof(float), begin, end);
    hash = mix_in(hash, t->sum, sizeof(float), begin, end);
    for (unsigned s = 0; s < RULE_MAX_SLOTS; s++) {
        hash = mix_in(hash, t->slots[s], sizeof(float), begin, end);
        hash = mix_in(hash, t->small[s], state_size(t->spec.format), begin, end);
        hash = mix_in(hash, t->scales[s], 1, begin / STATE_BLOCK,
                      (end + STATE_BLOCK - 1) / STATE_BLOCK);
    }
    return hash;
}

uint64_t tensor_exercise(struct tensor_spec spec, enum isa isa) {
    static const uint64_t steps[] = {1, 2, 1000};
    struct tensor t = tensor_new(spec);
    uint64_t hash = 0;
    for (size_t i = 0; i < sizeof steps / sizeof *steps; i++) {
        const struct gradient gradient = tensor_gradient(&t, 0);
        const double squares = kernel_sum_squares(isa, &gradient, spec.count);
        kernel_accumulate(isa, &gradient, t.sum, spec.count);
        tensor_update(&t, isa, steps[i]);
        const uint64_t buffers = tensor_hash(&t, 0, spec.count);
        hash = mix_in(hash, &squares, sizeof squares, 0, 1);
        hash = mix_in(hash, &buffers, sizeof buffers, 0, 1);
        tensor_next_gradient(&t);
        /* After the first step, factors whose products need rounding. */
        t.unscale = 0.3F;
        t.factor = 0.7F;
    }
    tensor_free(&t);
    return hash;
}
