/* Encoding and decoding on the CPU's threads. The bytes do not depend on how many there are. */
#include <sched.h>
#include <stdatomic.h>
#include <string.h>

#include "client/lib/payloads/coder.h"
#include "client/lib/threads.h"
#include "common/util.h"
#include "kernels/sparse/format.h"

/* Threads claim this many chunks at a time, so a slow one holds nobody up for long. */
enum { BATCH = 64, MOST_ASIDE = 128 };

/* One pass over a tensor. */
struct pass {
    enum { SCAN, MEASURE, SPARSE, DENSE } kind;
    enum isa isa;
    unsigned threads;
    const struct sparse_encoding *encoding;
    struct sparse_header dense;
    uint8_t *out;
    uint64_t room;
    /* For SPARSE: each batch's size, or 0 until it is known, and two batches' room per thread. */
    _Atomic uint64_t *sizes;
    uint8_t *spare;
    uint64_t batch_room;
    _Atomic uint64_t claimed; /* batches */
    _Atomic uint64_t size, kept;
    atomic_bool non_finite;
};

static bool has_outgrown_dense(struct pass *pass) { return pass->size >= pass->dense.size; }

/* A batch's place is known only once those before it have their sizes. Until then its thread keeps
 * it aside and goes on. That reads the tensor once, where measuring first would read it twice. */
struct writer {
    uint8_t *spare;
    uint64_t used, copied; /* bytes of it */
    uint64_t aside[MOST_ASIDE];
    unsigned count, placed; /* of those batches */
    uint64_t batch, offset; /* the last whose place this thread knows */
};

static bool find_place(const struct pass *pass, struct writer *writer, uint64_t batch, bool wait) {
    while (writer->batch < batch) {
        const uint64_t size = pass->sizes[writer->batch];
        if (!size && !wait)
            return false;
        if (!size)
            sched_yield();
        writer->offset += size;
        writer->batch += size != 0;
    }
    return true;
}

/* Returns whether none is left aside. What does not fit belongs to a payload that will be dense. */
static bool place_batches(const struct pass *pass, struct writer *writer, bool wait) {
    for (; writer->placed < writer->count; writer->placed++) {
        if (!find_place(pass, writer, writer->aside[writer->placed], wait))
            return false;
        const uint64_t size = pass->sizes[writer->batch];
        if (writer->offset + size <= pass->room)
            memcpy(pass->out + writer->offset, writer->spare + writer->copied, size);
        writer->copied += size;
    }
    writer->used = writer->copied = writer->count = writer->placed = 0;
    return true;
}

static struct sparse_tally write_batch(struct pass *pass, struct writer *writer, uint64_t batch,
                                       uint64_t end) {
    const bool direct = place_batches(pass, writer, false) &&
                        find_place(pass, writer, batch, false) &&
                        writer->offset + pass->batch_room <= pass->room;
    uint8_t *to = direct ? pass->out + writer->offset : writer->spare + writer->used;
    const struct sparse_tally tally =
        sparse_encode_chunks(pass->isa, pass->encoding, batch * BATCH, end, to);
    pass->sizes[batch] = max_u64(1, tally.size); /* only a refused one can be empty */
    if (!direct) {
        writer->aside[writer->count++] = batch;
        writer->used += pass->sizes[batch];
    }
    if (writer->count == MOST_ASIDE || writer->used > pass->batch_room)
        place_batches(pass, writer, true);
    return tally;
}

static struct sparse_tally run_batch(struct pass *pass, struct writer *writer, uint64_t batch) {
    const uint64_t begin = batch * BATCH;
    const uint64_t end = min_u64(begin + BATCH, chunks_in(pass->encoding->elements));
    if (pass->kind == SPARSE)
        return write_batch(pass, writer, batch, end);
    const enum sparse_values values = pass->dense.format.values;
    if (pass->kind == DENSE)
        return sparse_encode_dense(pass->isa, pass->encoding, values, begin, end,
                                   pass->out + SPARSE_HEADER_SIZE +
                                       dense_size(values, begin * CHUNK_ELEMENTS));
    return pass->kind == SCAN ? sparse_scan_chunks(pass->isa, pass->encoding, begin, end)
                              : sparse_measure_chunks(pass->isa, pass->encoding, begin, end);
}

/* A batch that is claimed is always finished, because later ones may wait for it. */
static void run_batches(void *context, unsigned share) {
    struct pass *pass = context;
    const uint64_t batches = divide_up(chunks_in(pass->encoding->elements), BATCH);
    struct writer writer = {pass->spare + 2 * pass->batch_room * share,
                            .offset = SPARSE_HEADER_SIZE};
    while (!pass->non_finite && !(pass->kind == SPARSE && has_outgrown_dense(pass))) {
        const uint64_t batch = pass->claimed++;
        if (batch >= batches)
            break;
        const struct sparse_tally tally = run_batch(pass, &writer, batch);
        pass->size += tally.size;
        pass->kept += tally.kept;
        if (tally.non_finite)
            pass->non_finite = true;
    }
    place_batches(pass, &writer, true);
}

static void run_pass(struct pass *pass, unsigned kind) {
    pass->kind = kind;
    pass->claimed = pass->kept = 0;
    pass->size = SPARSE_HEADER_SIZE;
    threads_run(pass->threads, run_batches, pass);
}

struct marking {
    const struct pass *pass;
    uint8_t *flags;
};

static void mark_share(void *context, unsigned share) {
    const struct marking *marking = context;
    const struct pass *pass = marking->pass;
    const struct sparse_encoding *encoding = pass->encoding;
    const uint64_t count = sparse_block_count(&encoding->blocks), bytes = divide_up(count, 8);
    sparse_mark_blocks(pass->isa, &encoding->source, &encoding->blocks, encoding->threshold,
                       bytes * share / pass->threads * 8,
                       min_u64(count, bytes * (share + 1) / pass->threads * 8), marking->flags);
}

/* A guess from a few chunks, which decides only the order of the passes. */
static bool looks_dense(const struct pass *pass) {
    enum { SAMPLES = 4 };
    const uint64_t chunks = pass->encoding->elements / CHUNK_ELEMENTS;
    bool dense = chunks >= BATCH;
    for (uint64_t i = 0; dense && i < SAMPLES; i++) {
        const uint64_t chunk = chunks * i / SAMPLES;
        dense = sparse_measure_chunks(pass->isa, pass->encoding, chunk, chunk + 1).size >=
                values_size(pass->dense.format.values, CHUNK_ELEMENTS);
    }
    return dense;
}

/* Returns whether the payload is dense. Records are written in the hope that they are smaller,
 * unless that is unlikely, or the residual is overwritten: which allows neither a second try nor a
 * refusal half way. */
static bool run_passes(struct pass *pass) {
    const struct sparse_encoding *encoding = pass->encoding;
    const bool in_place = encoding->left && encoding->left == encoding->source.residual;
    bool dense = !encoding->codec->select;
    if (dense || pass->room < pass->dense.size) {
        if (in_place)
            run_pass(pass, SCAN);
    } else if (in_place || looks_dense(pass)) {
        run_pass(pass, MEASURE);
        dense = has_outgrown_dense(pass);
    }
    if (!dense) {
        run_pass(pass, SPARSE);
        dense = has_outgrown_dense(pass);
    }
    if (dense)
        run_pass(pass, DENSE);
    return dense;
}

static gradd_code encode(struct payload_call call, struct sparse_encoding encoding, uint8_t *out,
                         struct payload_outcome *outcome, gradd_error *error) {
    struct pass pass = {
        .isa = call.coder->isa,
        .threads = threads_for(encoding.elements, call.threads),
        .encoding = &encoding,
        .dense = sparse_dense_header(&encoding),
        .out = out,
        .room = sparse_bound(&encoding),
    };
    if (encoding.codec->select)
        pass.batch_room = min_u64(BATCH, chunks_in(encoding.elements)) * SPARSE_MOST_RECORD;
    const bool marks = encoding.codec->settings & USES_BLOCKS;
    const uint64_t flags_size = marks ? divide_up(sparse_block_count(&encoding.blocks), 8) : 0;
    const uint64_t sizes_size = (chunks_in(encoding.elements) / BATCH + 1) * sizeof *pass.sizes;
    AUTO_FREE uint8_t *scratch =
        malloc(sizes_size + flags_size + 2 * pass.batch_room * pass.threads);
    if (!scratch)
        return FAIL_NO_MEMORY(error);
    uint8_t *flags = scratch + sizes_size;
    pass.sizes = memset(scratch, 0, sizes_size);
    pass.spare = flags + flags_size;
    encoding.flags = flags;

    if (marks)
        threads_run(pass.threads, mark_share, &(struct marking){&pass, flags});
    const bool dense = run_passes(&pass);
    const struct sparse_header sparse = {encoding.format, false, encoding.elements, pass.size};
    *outcome = (struct payload_outcome){dense ? pass.dense : sparse, pass.kept,
                                        .non_finite = pass.non_finite};
    if (!outcome->non_finite)
        sparse_write_header(&outcome->header, out);
    return GRADD_OK;
}

struct reading {
    enum isa isa;
    const uint8_t *payload;
    struct sparse_header header;
    struct payload_target target;
    struct sparse_cursor starts[MOST_THREADS + 1]; /* of each share, and the end */
    const char *problems[MOST_THREADS];
};

static void check_share(void *context, unsigned share) {
    struct reading *reading = context;
    struct sparse_cursor cursor = reading->starts[share];
    reading->problems[share] = sparse_check_chunks(&reading->header, reading->payload, &cursor,
                                                   reading->starts[share + 1].chunk);
}

static void decode_share(void *context, unsigned share) {
    struct reading *reading = context;
    struct sparse_cursor cursor = reading->starts[share];
    reading->problems[share] = sparse_decode_chunks(
        reading->isa, &reading->header, reading->payload, &cursor, reading->starts[share + 1].chunk,
        reading->target.dtype, reading->target.add, reading->target.values);
}

static const char *read_shares(struct reading *reading, unsigned threads,
                               void (*work)(void *context, unsigned share)) {
    threads_run(threads, work, reading);
    for (unsigned share = 0; share < threads; share++)
        if (reading->problems[share])
            return reading->problems[share];
    return NULL;
}

static const char *read_payload(struct reading *reading, uint64_t size, uint32_t allowed,
                                uint64_t *kept) {
    const char *problem = sparse_read_header(reading->payload, size, &reading->header);
    const uint64_t elements = reading->header.elements;
    const unsigned threads = threads_for(elements, allowed);
    reading->starts[0] = SPARSE_START;
    for (unsigned share = 1; !problem && share <= threads; share++) {
        reading->starts[share] = reading->starts[share - 1];
        problem = sparse_skip_chunks(&reading->header, reading->payload, &reading->starts[share],
                                     chunks_in(elements) * share / threads);
    }
    *kept = reading->starts[threads].kept;
    if (!problem && !reading->header.dense)
        problem = read_shares(reading, threads, check_share);
    if (!problem && reading->target.values && reading->target.elements == elements)
        problem = read_shares(reading, threads, decode_share);
    return problem;
}

static gradd_code decode(struct payload_call call, const uint8_t *payload, uint64_t size,
                         struct payload_target target, struct payload_outcome *outcome,
                         gradd_error *error) {
    (void)error;
    struct reading reading = {.isa = call.coder->isa, .payload = payload, .target = target};
    outcome->problem = read_payload(&reading, size, call.threads, &outcome->kept);
    outcome->header = reading.header;
    return GRADD_OK;
}

const struct payload_device payloads_on_cpu = {encode, decode};
