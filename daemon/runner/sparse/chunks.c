#include "daemon/runner/sparse/chunks.h"

#include <string.h>

#include "common/crash.h"

struct sparse_entry *sifted_entry(const struct work *work, const struct part *part) {
    struct job_control *control = work->memory->control;
    return &control->sparse[part->tensor - control->tensors];
}

struct sparse_ledger *sifted_ledger(const struct work *work, const struct part *part) {
    struct sparse_entry *entry = sifted_entry(work, part);
    return &entry->ledgers[entry->staged & 1];
}

/* An update reads what is kept as fp32. A payload has the dtype of the gradient that came in. */
struct sparse_format sifted_format(const struct work *work, const struct part *part) {
    const enum dtype dtype =
        rule_is_none(work->memory->rule) ? part->tensor->gradient_dtype : DTYPE_F32;
    return (struct sparse_format){(enum sparse_values)dtype, work->memory->config.sparse.packed};
}

struct patterns sifted_patterns(const struct work *work, const struct part *part) {
    return (struct patterns){memory_at(work->memory, part->tensor, BUFFER_PATTERNS, 0),
                             part->tensor->elements,
                             sparse_current(sifted_entry(work, part))->patterns.seen};
}

struct sparse_source sifted_source(const struct work *work, const struct piece *piece,
                                   const struct buffers *buffers, uint64_t element) {
    return (struct sparse_source){work_gradient(work, piece, buffers, element),
                                  (float)(1 / (double)work->memory->config.accumulation_steps),
                                  (const float *)buffers->at[BUFFER_RESIDUAL] + element};
}

struct sparse_blocks sifted_blocks(const struct work *work, const struct part *part) {
    const uint64_t elements = part->tensor->elements;
    const uint64_t columns = work->memory->control->request.columns;
    return (struct sparse_blocks){elements, columns && elements % columns == 0 ? columns : 0,
                                  work->memory->config.sparse.block_size};
}

uint8_t *sifted_block_flags(const struct work *work, const struct part *part) {
    return memory_at(work->memory, part->tensor, BUFFER_PAYLOAD, payload_room(part->tensor));
}

static size_t length_at(const struct piece *piece, uint64_t element) {
    return min_u64(CHUNK_ELEMENTS, piece->slice->count - element);
}

void sifted_note_mask(const struct work *work, const struct piece *piece, uint64_t element,
                      const struct sparse_mask *mask) {
    const size_t count = length_at(piece, element);
    struct sifted_chunk *found = sifted_chunk_at(work, piece, element);
    found->kept = mask->kept;
    found->size = (uint32_t)sparse_chunk_size(sifted_format(work, piece->part), mask, count);
    const struct patterns patterns = sifted_patterns(work, piece->part);
    if (patterns.history)
        patterns_add(patterns, piece->slice->first + element, count, mask);
}

/* A chunk in hand. */
struct chunk {
    const struct work *work;
    enum isa isa;
    const struct piece *piece;
    const struct sparse_ledger *ledger;
    struct buffers buffers;
    uint64_t element; /* of the piece */
    size_t count;
    struct sparse_mask mask;
    _Alignas(64) float x[CHUNK_ELEMENTS], left[CHUNK_ELEMENTS];
};

static struct gradient floats(const float *values) {
    return (struct gradient){.values = values, .dtype = DTYPE_F32, .unscale = 1};
}

static double squares(const struct chunk *chunk, const float *values) {
    const struct gradient gradient = floats(values);
    return kernel_sum_squares(chunk->isa, &gradient, chunk->count);
}

static void correct(struct chunk *chunk) {
    const struct sparse_source source =
        sifted_source(chunk->work, chunk->piece, &chunk->buffers, chunk->element);
    sparse_correct(chunk->isa, &source, chunk->count, chunk->x);
}

static void choose(struct chunk *chunk) {
    const struct part *part = chunk->piece->part;
    if (chunk->work->memory->control->request.in_blocks) {
        const struct sparse_blocks blocks = sifted_blocks(chunk->work, part);
        sparse_select_blocks(&blocks, sifted_block_flags(chunk->work, part), chunk->element,
                             chunk->count, &chunk->mask);
    } else {
        sparse_select_above(chunk->isa, chunk->x, chunk->count, chunk->ledger->threshold,
                            &chunk->mask);
    }
}

static void inspect(struct chunk *chunk, struct sifted_chunk *found) {
    choose(chunk);
    sifted_note_mask(chunk->work, chunk->piece, chunk->element, &chunk->mask);
    sparse_split(chunk->isa, chunk->x, &chunk->mask, chunk->count, chunk->x, chunk->left);
    found->kept_squares = squares(chunk, chunk->x);
    found->left_squares = squares(chunk, chunk->left);
}

/* More than the longest record, in which each element has an index of its own. */
enum { RECORD_ROOM = 3 * sizeof(float) * CHUNK_ELEMENTS };

/* Also sets `left`, with what a 16-bit payload rounds away. */
static size_t write_record(struct chunk *chunk, uint8_t *out) {
    const struct sparse_format format = sifted_format(chunk->work, chunk->piece->part);
    if (chunk->ledger->dense)
        return sparse_write_dense(chunk->isa, format.values, chunk->x, chunk->count, out,
                                  chunk->left);
    choose(chunk);
    return sparse_write_chunk(chunk->isa, format, chunk->x, &chunk->mask, chunk->count, out,
                              chunk->left);
}

/* Through a buffer, because a client may have changed the gradient since it was measured. */
static void encode(struct chunk *chunk, struct sifted_chunk *found) {
    uint8_t record[RECORD_ROOM];
    const bool fits = write_record(chunk, record) == found->size;
    found->left_squares = fits ? squares(chunk, chunk->left) : __builtin_nan("");
    if (fits)
        memcpy(memory_at(chunk->work->memory, chunk->piece->part->tensor, BUFFER_PAYLOAD,
                         found->offset),
               record, found->size);
}

static void update(struct chunk *chunk, struct bookmark bookmark) {
    const struct work *work = chunk->work;
    if (chunk->ledger->dense) {
        memset(chunk->left, 0, chunk->count * sizeof(float));
    } else {
        choose(chunk);
        sparse_split(chunk->isa, chunk->x, &chunk->mask, chunk->count, chunk->x, chunk->left);
    }
    struct update update = work_update(work, chunk->piece, &chunk->buffers, chunk->element);
    update.gradient = floats(chunk->x);
    update.factor = work->memory->control->decision.clip;
    kernel_update_once(chunk->isa, work->memory->rule, &update, chunk->count, bookmark);
}

/* A chunk has twice its length in the journal: for its update, and then for its residual. So the
 * update, even when it is finished by another runner, reads only old residuals. */
static void apply(struct chunk *chunk, struct bookmark bookmark) {
    const struct bookmark feedback = {bookmark.journal, bookmark.origin + CHUNK_ELEMENTS};
    float *residual = (float *)chunk->buffers.at[BUFFER_RESIDUAL] + chunk->element;
    kernel_roll_back_sum(residual, chunk->count, feedback);
    correct(chunk);
    if (rule_is_none(chunk->work->memory->rule)) {
        uint8_t record[RECORD_ROOM];
        write_record(chunk, record);
    } else {
        update(chunk, bookmark);
    }
    crash_point("feeding-back");
    const struct gradient left = floats(chunk->left);
    if (memcmp(residual, chunk->left, chunk->count * sizeof(float)) != 0) /* often, both are 0 */
        kernel_accumulate_once(chunk->isa, &left, residual, chunk->count, feedback);
}

void sifted_run(const struct work *work, enum isa isa, enum pass_kind kind,
                const struct piece *piece, uint64_t first, uint64_t count,
                struct bookmark bookmark) {
    struct chunk chunk; /* an initialiser would clear its arrays */
    chunk.work = work;
    chunk.isa = isa;
    chunk.piece = piece;
    chunk.ledger = sifted_ledger(work, piece->part);
    chunk.buffers = memory_buffers(work->memory, piece->slice);
    for (chunk.element = first; chunk.element < first + count; chunk.element += CHUNK_ELEMENTS) {
        chunk.count = length_at(piece, chunk.element);
        if (kind == PASS_UPDATE) {
            apply(&chunk, bookmark);
            bookmark.origin += 2 * (uint64_t)CHUNK_ELEMENTS;
            continue;
        }
        struct sifted_chunk *found = sifted_chunk_at(work, piece, chunk.element);
        correct(&chunk);
        if (kind == PASS_MOMENTS)
            found->moments = sparse_moments(isa, chunk.x, chunk.count);
        else if (kind == PASS_INSPECT)
            inspect(&chunk, found);
        else
            encode(&chunk, found);
    }
}
