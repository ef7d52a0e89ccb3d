/* The gradients are laid end to end and cut into buckets, of which each member sums one share. It
 * gets that share from all the others, adds them in the members' order, and sends each the result.
 * So the traffic is a ring's, and the bits depend on neither the buckets nor the timing. */
#include "daemon/runner/exchange/reduce.h"

#include <string.h>

#include "common/crash.h"
#include "daemon/runner/paging/pager.h"

/* Tensors and shares start on a cache line of any dtype. */
enum { ALIGNMENT = 32 };
/* One bucket is summed while the next arrives and the last one's results leave. */
enum { SLOTS = 2 };
enum area { OUTGOING, INCOMING, RESULTS, AREAS };
_Static_assert(SLOTS *AREAS == STAGED_BUCKETS && 2 * SLOTS <= ENGINE_BATCHES, "");

gradd_code reducer_reserve(struct reducer *reducer, const struct work *work, gradd_error *error) {
    const uint64_t bucket = work->memory->config.team.bucket_mb * MIB;
    reducer->bucket_elements = bucket / sizeof(float);
    if (!reducer->staging && !(reducer->staging = calloc(STAGED_BUCKETS, bucket)))
        return FAIL_NO_MEMORY(error);
    uint64_t *starts = reallocarray(reducer->starts, work->on_cpu.count + 1, sizeof *starts);
    if (!starts)
        return FAIL_NO_MEMORY(error);
    reducer->starts = starts;
    starts[0] = 0;
    for (uint32_t i = 0; i < work->on_cpu.count; i++)
        starts[i + 1] = starts[i] + round_up(work->on_cpu.all[i].slice->count, ALIGNMENT);
    return GRADD_OK;
}

struct reduction {
    const struct reducer *reducer;
    struct engine *engine;
    const struct work *work;
    enum isa isa;
    const float *unscales;
    uint64_t total, share; /* elements: in all, and of one member in a whole bucket */
    uint64_t first_tag;
};

/* Elements of one piece, and where they lie in a share as it is sent and as its result comes back.
 */
struct run {
    const struct piece *piece;
    uint64_t first, count;
    uint64_t sent_at, result_at;
};

struct share {
    const struct reduction *reduction;
    uint64_t at, end; /* among all that is exchanged */
    uint32_t piece;
    uint64_t sent_size, result_size; /* of its runs so far */
};

/* A window's sum goes as fp32, and a single gradient as it is. */
static bool sends_sums(const struct reduction *reduction) {
    return reduction->work->memory->config.accumulation_steps > 1;
}

static enum dtype sent_dtype(const struct reduction *reduction, const struct piece *piece) {
    return sends_sums(reduction) ? DTYPE_F32 : piece->part->tensor->gradient_dtype;
}

static struct share share_of(const struct reduction *reduction, uint64_t bucket, uint32_t member) {
    const uint64_t members = reduction->engine->count;
    const uint64_t start = bucket * members * reduction->share;
    const uint64_t even = round_up(divide_up(reduction->total - start, members), ALIGNMENT);
    const uint64_t length = min_u64(reduction->share, even);
    struct share share = {reduction, min_u64(start + member * length, reduction->total),
                          .end = min_u64(start + (member + 1) * length, reduction->total)};
    for (uint32_t count = reduction->work->on_cpu.count; count > 1;) {
        const uint32_t half = count / 2;
        share.piece += reduction->reducer->starts[share.piece + half] <= share.at ? half : 0;
        count -= half;
    }
    return share;
}

static bool next_run(struct share *share, struct run *out) {
    if (share->at == share->end)
        return false;
    const uint64_t *start = &share->reduction->reducer->starts[share->piece];
    const struct piece *piece = &share->reduction->work->on_cpu.all[share->piece++];
    const uint64_t first = share->at - *start;
    const uint64_t padded = min_u64(share->end, start[1]) - share->at;
    *out = (struct run){piece, first, min_u64(padded, piece->slice->count - first),
                        share->sent_size, share->result_size};
    const uint64_t taken = (share->at += padded) == share->end ? out->count : padded;
    share->sent_size += taken * dtype_size(sent_dtype(share->reduction, piece));
    share->result_size += taken * sizeof(float);
    return true;
}

/* Its sizes, and whether it lies in one tensor: then it needs no packing. */
static bool measure(struct share *share, struct run *only) {
    unsigned runs = 0;
    while (next_run(share, only))
        runs++;
    return runs == 1;
}

static char *staged(const struct reduction *reduction, enum area area, uint64_t bucket,
                    uint32_t member) {
    const uint64_t place = bucket % SLOTS * AREAS + area;
    return reduction->reducer->staging +
           (place * reduction->reducer->bucket_elements + member * reduction->share) *
               sizeof(float);
}

static void *array_at(const struct reduction *reduction, struct run run, enum buffer buffer) {
    return memory_at(reduction->work->memory, run.piece->part->tensor, buffer,
                     run.piece->slice->first + run.first);
}

static void pack(const struct reduction *reduction, struct run run, char *out) {
    const struct part *part = run.piece->part;
    const uint64_t size = run.count * dtype_size(sent_dtype(reduction, run.piece));
    const struct gradient gradient = {array_at(reduction, run, BUFFER_GRADIENT),
                                      part->accumulated ? (float *)out : NULL,
                                      part->tensor->gradient_dtype, reduction->work->unscale};
    if (part->accumulated)
        pager_read(reduction->work->memory->pager, out,
                   array_at(reduction, run, BUFFER_ACCUMULATOR), size);
    if (part->ready && sends_sums(reduction))
        kernel_accumulate(reduction->isa, &gradient, (float *)out, run.count);
    else if (part->ready && gradient.values)
        memcpy(out, gradient.values, size);
    else if (!part->accumulated)
        memset(out, 0, size);
}

/* This member's gradients in another's share, or in its own. */
static const char *outgoing(const struct reduction *reduction, uint64_t bucket, uint32_t member,
                            uint64_t *size) {
    struct share share = share_of(reduction, bucket, member);
    struct share rest = share;
    struct run run;
    const bool direct = measure(&share, &run) && run.piece->part->ready && !sends_sums(reduction);
    *size = share.sent_size;
    if (direct)
        return array_at(reduction, run, BUFFER_GRADIENT);
    char *out = staged(reduction, OUTGOING, bucket, member);
    while (next_run(&rest, &run))
        pack(reduction, run, out + run.sent_at);
    return out;
}

static char *result_place(const struct reduction *reduction, uint64_t bucket, uint32_t member,
                          uint64_t *size) {
    struct share share = share_of(reduction, bucket, member);
    struct run run;
    const bool direct = measure(&share, &run);
    *size = share.result_size;
    return direct ? array_at(reduction, run, BUFFER_REDUCED)
                  : staged(reduction, RESULTS, bucket, member);
}

/* Each member starts with the next one, so that none is sent to by all at once. */
#define FOR_EACH_PEER(name, engine)                                                                \
    for (uint32_t name = ((engine)->index + 1) % (engine)->count; (name) != (engine)->index;       \
         (name) = ((name) + 1) % (engine)->count)

static void scatter(const struct reduction *reduction, uint64_t bucket) {
    struct engine *engine = reduction->engine;
    const uint64_t tag = reduction->first_tag + 2 * bucket;
    struct share own = share_of(reduction, bucket, engine->index);
    measure(&own, &(struct run){0});
    FOR_EACH_PEER (peer, engine) {
        if (own.sent_size)
            engine->type->receive(engine, bucket % SLOTS, peer, tag,
                                  staged(reduction, INCOMING, bucket, peer), own.sent_size);
        uint64_t size;
        const char *data = outgoing(reduction, bucket, peer, &size);
        if (size)
            engine->type->send(engine, bucket % SLOTS, peer, tag, data, size);
    }
}

static void add_up(const struct reduction *reduction, uint64_t bucket, char *result) {
    const struct engine *engine = reduction->engine;
    uint64_t size;
    const char *own = outgoing(reduction, bucket, engine->index, &size);
    struct share share = share_of(reduction, bucket, engine->index);
    for (struct run run; next_run(&share, &run);) {
        const enum dtype dtype = sent_dtype(reduction, run.piece);
        for (uint64_t i = 0; i < run.count; i += CHUNK_ELEMENTS) { /* which stays in the cache */
            float *sum = (float *)(result + run.result_at) + i;
            for (uint32_t member = 0; member < engine->count; member++) {
                const char *values =
                    member == engine->index ? own : staged(reduction, INCOMING, bucket, member);
                const float unscale = sends_sums(reduction) ? 1 : reduction->unscales[member];
                const struct gradient term = {values + run.sent_at + i * dtype_size(dtype),
                                              member ? sum : NULL, dtype,
                                              unscale / (float)engine->count};
                kernel_accumulate(reduction->isa, &term, sum,
                                  min_u64(CHUNK_ELEMENTS, run.count - i));
            }
        }
    }
}

static void gather(const struct reduction *reduction, uint64_t bucket) {
    struct engine *engine = reduction->engine;
    const uint64_t tag = reduction->first_tag + 2 * bucket + 1;
    const unsigned batch = SLOTS + bucket % SLOTS;
    uint64_t size;
    FOR_EACH_PEER (peer, engine) { /* first, so that a peer that is ahead need not wait */
        char *place = result_place(reduction, bucket, peer, &size);
        if (size)
            engine->type->receive(engine, batch, peer, tag, place, size);
    }
    char *result = result_place(reduction, bucket, engine->index, &size);
    add_up(reduction, bucket, result);
    FOR_EACH_PEER (peer, engine)
        if (size)
            engine->type->send(engine, batch, peer, tag, result, size);
}

static gradd_code unpack(const struct reduction *reduction, uint64_t bucket, gradd_error *error) {
    struct engine *engine = reduction->engine;
    TRY(engine->type->finish(engine, SLOTS + bucket % SLOTS, error));
    for (uint32_t member = 0; member < engine->count; member++) {
        uint64_t size;
        const char *result = result_place(reduction, bucket, member, &size);
        struct share share = share_of(reduction, bucket, member);
        for (struct run run;
             result == staged(reduction, RESULTS, bucket, member) && next_run(&share, &run);)
            memcpy(array_at(reduction, run, BUFFER_REDUCED), result + run.result_at,
                   run.count * sizeof(float));
    }
    return GRADD_OK;
}

gradd_code reducer_run(const struct reducer *reducer, struct engine *engine,
                       const struct work *work, enum isa isa, const float *unscales,
                       gradd_error *error) {
    const struct reduction reduction = {
        reducer,
        engine,
        work,
        isa,
        unscales,
        .total = reducer->starts[work->on_cpu.count],
        .share = reducer->bucket_elements / engine->count / ALIGNMENT * ALIGNMENT,
        .first_tag = engine->next_tag,
    };
    const uint64_t buckets = divide_up(reduction.total, reduction.share * engine->count);
    engine->next_tag += 2 * buckets;
    for (uint64_t turn = 0; turn < buckets + 2; turn++) {
        if (turn < buckets)
            scatter(&reduction, turn);
        crash_point("exchanging");
        if (turn >= 1 && turn - 1 < buckets) {
            TRY(engine->type->finish(engine, (turn - 1) % SLOTS, error));
            gather(&reduction, turn - 1);
        }
        if (turn >= 2)
            TRY(unpack(&reduction, turn - 2, error));
    }
    return GRADD_OK;
}

/* Each member passes a piece on while it gets the next. */
gradd_code broadcast_weights(struct engine *engine, const struct memory *memory, uint32_t first,
                             gradd_error *error) {
    for (uint32_t i = first; i < memory->cuts.count.tensors; i++) {
        const struct tensor_record *tensor = &memory->control->tensors[i];
        char *weights = memory_at(memory, tensor, BUFFER_WEIGHTS, 0);
        const uint64_t total = buffer_size(tensor, BUFFER_WEIGHTS);
        for (uint64_t done = 0; done < total; done += MIB) {
            const uint64_t size = min_u64(MIB, total - done);
            const uint64_t tag = engine->next_tag++;
            if (engine->index > 0)
                engine->type->receive(engine, 0, engine->index - 1, tag, weights + done, size);
            TRY(engine->type->finish(engine, 0, error));
            if (engine->index + 1 < engine->count)
                engine->type->send(engine, 0, engine->index + 1, tag, weights + done, size);
        }
    }
    return engine->type->finish(engine, 0, error);
}
