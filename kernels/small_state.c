/* The update of bf16 and int8 state, compiled once per instruction set like variant.c. It goes
 * block by block, because no code is known until the block's largest value is. */
#include <string.h>

#include "kernels/codes.h"
#include "kernels/loops.h"
#include "kernels/noise.h"

enum { CACHE_LINE = 64 };

#define FOR_EACH_USED_SLOT(u) FOR_EACH_SLOT if ((u)->coefficients.slots >> s & 1)

/* Elements [start, start + count) of a call, and their slots' new values until those are stored. */
struct block {
    size_t start, count;
    uint32_t draw;
    vi most[RULE_MAX_SLOTS];
    _Alignas(CACHE_LINE) float slots[RULE_MAX_SLOTS][STATE_BLOCK];
};

VEC_INLINE bool is_squares(const struct update *u, unsigned slot) {
    return u->coefficients.squares >> slot & 1;
}

VEC_INLINE void fetch_ahead(const void *array, size_t start, size_t element_size) {
    VEC_UNROLL(4)
    for (size_t line = 0; line < STATE_BLOCK * element_size; line += CACHE_LINE)
        prefetch(array, (start + UPDATE_AHEAD) * element_size + line, 1);
}

VEC_INLINE void keep_row(unsigned char *row, const void *array, size_t start, size_t count,
                         size_t element_size) {
    if (!element_size)
        return;
    const char *old = (const char *)array + start * element_size;
    fetch_ahead(array, start, element_size);
    if (VEC_WIDTH == 1) {
        memcpy(row, old, count * element_size);
        return;
    }
    VEC_UNROLL(8)
    for (size_t at = 0; at < STATE_BLOCK * element_size; at += sizeof(vf))
        v_store((float *)(row + at), v_load((const float *)(old + at)));
}

VEC_INLINE void keep_block(const struct update *u, size_t start, size_t count,
                           struct journal *journal) {
    keep_row(journal->old[JOURNAL_WEIGHTS], u->weights, start, count, dtype_size(u->dtype));
    keep_row(journal->old[JOURNAL_MASTER], u->master, start, count, master_size(u->dtype));
    FOR_EACH_USED_SLOT(u) {
        keep_row(journal->old[JOURNAL_SLOT + s], u->slots[s], start, count, state_size(u->format));
        if (u->format == STATE_INT8)
            journal->old_scales[s] = u->scales[s][start / STATE_BLOCK];
    }
}

/* Stores the block's weights, and leaves its slots in `block`. The rule sees them unrounded. */
VEC_INLINE void apply_to_block(rule_body *apply, const struct update *u, struct block *block) {
    const vf factor = v_set(u->coefficients.maximize ? -u->factor : u->factor);
    uint32_t scales[RULE_MAX_SLOTS] = {0};
    FOR_EACH_USED_SLOT(u) {
        scales[s] = u->format == STATE_INT8 ? u->scales[s][block->start / STATE_BLOCK] : 0;
        block->most[s] = vi_set(0);
    }
    VEC_UNROLL(1)
    for (size_t at = 0; at < block->count; at += VEC_WIDTH) {
        const size_t i = block->start + at;
        vf slots[RULE_MAX_SLOTS] = {0};
        FOR_EACH_USED_SLOT(u) {
            slots[s] = u->format == STATE_INT8
                           ? decode(is_squares(u, s), (const uint8_t *)u->slots[s] + i, scales[s])
                           : load_as(DTYPE_BF16, u->slots[s], i);
        }
        const vf gradient = load_gradient(u->gradient.dtype, &u->gradient, i) * factor;
        vf weight = load_master(u->dtype, u->weights, u->master, i);

        weight = apply(&u->coefficients, weight, gradient, slots);

        if (__builtin_expect(v_any_nan(weight, slots[0], slots[1], slots[2]), 0)) {
            weight = canonical(weight);
            FOR_EACH_SLOT slots[s] = canonical(slots[s]);
        }
        store_master(u->dtype, u->weights, u->master, i, weight);
        FOR_EACH_USED_SLOT(u) {
            v_store(block->slots[s] + at, slots[s]);
            block->most[s] = vi_max(block->most[s], magnitude_of(slots[s]));
        }
    }
}

VEC_INLINE void store_slot(const struct update *u, const struct block *block, unsigned s) {
    const bool squares = is_squares(u, s);
    const uint32_t scale = scale_for(squares, (uint32_t)vi_most(block->most[s]));
    if (u->format == STATE_INT8)
        u->scales[s][block->start / STATE_BLOCK] = (uint8_t)scale;
    for (size_t at = 0; at < block->count; at += VEC_WIDTH)
        store_rounded(u->format, squares, u->slots[s], block->start + at,
                      v_load(block->slots[s] + at), noise_at(block->draw, (uint32_t)at), scale);
}

/* `u` is a copy, which no store can alias. Whatever the caller has made constant in it is
 * specialised, and the rest is tested as the loop goes. */
VEC_INLINE void update_blocks(rule_body *apply, const struct update u, size_t begin, size_t end,
                              struct bookmark bookmark) {
    struct block block;
    for (block.start = begin; block.start < end; block.start += STATE_BLOCK) {
        const size_t left = end - block.start;
        block.count = VEC_WIDTH == 1 && left < STATE_BLOCK ? left : STATE_BLOCK;
        block.draw = (uint32_t)noise_mix(u.noise_key, (u.first + block.start) / STATE_BLOCK);
        if (u.gradient.values)
            fetch_ahead(u.gradient.values, block.start, dtype_size(u.gradient.dtype));
        keep_block(&u, block.start, block.count, bookmark.journal);
        journal_mark(bookmark.journal, bookmark.origin + block.start, block.count);
        apply_to_block(apply, &u, &block);
        FOR_EACH_USED_SLOT(&u) store_slot(&u, &block, s);
        journal_mark(bookmark.journal, bookmark.origin + block.start + block.count, 0);
    }
}

static bool is_usual_adam(const struct update *u) {
    return u->dtype != DTYPE_F16 && u->gradient.dtype == u->dtype && u->gradient.values &&
           !u->gradient.accumulated && u->coefficients.slots == 3 &&
           u->coefficients.value[ADAM_C_L2] == 0;
}

/* Tells the compiler what is_usual_adam() has found. */
VEC_INLINE void update_usual_adam(enum state_format format, enum dtype dtype, struct update u,
                                  size_t begin, size_t end, struct bookmark bookmark) {
    if (!u.gradient.values)
        __builtin_unreachable();
    u.format = format;
    u.dtype = u.gradient.dtype = dtype;
    u.gradient.accumulated = NULL;
    u.coefficients.slots = 3;
    u.coefficients.squares = ADAM_SQUARES;
    u.coefficients.value[ADAM_C_L2] = 0;
    update_blocks(adam_apply, u, begin, end, bookmark);
}

static void update_adam_quickly(const struct update *u, size_t begin, size_t end,
                                struct bookmark bookmark) {
    if (u->format == STATE_INT8 && u->dtype == DTYPE_BF16)
        update_usual_adam(STATE_INT8, DTYPE_BF16, *u, begin, end, bookmark);
    else if (u->format == STATE_INT8)
        update_usual_adam(STATE_INT8, DTYPE_F32, *u, begin, end, bookmark);
    else if (u->dtype == DTYPE_BF16)
        update_usual_adam(STATE_BF16, DTYPE_BF16, *u, begin, end, bookmark);
    else
        update_usual_adam(STATE_BF16, DTYPE_F32, *u, begin, end, bookmark);
}

#define DEFINE_UPDATE(name, body)                                                                  \
    static void update_##name(const struct update *update, size_t begin, size_t end,               \
                              struct bookmark bookmark) {                                          \
        rule_body *const apply = body##_apply;                                                     \
        if (VEC_WIDTH > 1 && apply == adam_apply && is_usual_adam(update))                         \
            update_adam_quickly(update, begin, end, bookmark);                                     \
        else                                                                                       \
            update_blocks(apply, *update, begin, end, bookmark);                                   \
    }
FOR_EACH_RULE(DEFINE_UPDATE)

#define ROW(name, body) update_##name,
update_function *const SMALL_UPDATES[] = {FOR_EACH_RULE(ROW)};
