#include "daemon/runner/cpu_pass.h"

/* Chunks that a worker claims at once: enough for the prefetchers to reach their stride, and few
 * enough that the workers finish together. */
enum { CHUNKS_PER_CLAIM = 64 };

/* Elements [first, first + count) of a piece. */
static void run(const struct cpu_pass *pass, const struct piece *piece, uint64_t first,
                uint64_t count) {
    const struct work *work = pass->work;
    const struct buffers buffers = memory_buffers(work->memory, piece->slice);
    if (pass->kind == PASS_UPDATE) {
        const struct update update = work_update(work, piece, &buffers, first);
        kernel_update(pass->isa, work->memory->rule, &update, count);
    } else if (pass->kind == PASS_ACCUMULATE) {
        const struct gradient gradient = work_gradient(work, piece, &buffers, first);
        float *sum = work_sum(piece, &buffers, first);
        if (sum)
            kernel_accumulate(pass->isa, &gradient, sum, count);
    } else {
        for (uint64_t i = first; i < first + count; i += CHUNK_ELEMENTS) {
            const struct gradient gradient = work_gradient(work, piece, &buffers, i);
            piece->sums[i / CHUNK_ELEMENTS] = kernel_sum_squares(
                pass->isa, &gradient, min_u64(CHUNK_ELEMENTS, first + count - i));
        }
    }
}

static void run_in_segment(struct cpu_pass *pass, const struct piece *piece, uint64_t first,
                           uint64_t count) {
    const uint32_t segment = piece->slice->segment;
    if (pass->abandoned || !trainer_await(pass->trainer, segment + 1)) {
        pass->abandoned = true;
        return;
    }
    run(pass, piece, first, count);
    const uint32_t chunks = (uint32_t)divide_up(count, CHUNK_ELEMENTS);
    if (pass->kind == PASS_UPDATE &&
        atomic_fetch_sub(&pass->chunks_left[segment], chunks) == chunks)
        atomic_store(&pass->trainer->signals->updated[segment], 1);
}

static const struct piece *piece_with_chunk(const struct pieces *pieces, uint64_t chunk) {
    const struct piece *piece = pieces->all;
    for (uint32_t count = pieces->count; count > 1;) {
        const uint32_t half = count / 2;
        const bool later = piece[half].first_chunk <= chunk;
        piece += later ? half : 0;
        count = later ? count - half : half;
    }
    return piece;
}

static void visit_chunks(void *context, uint64_t begin, uint64_t end) {
    struct cpu_pass *pass = context;
    for (const struct piece *piece = piece_with_chunk(&pass->work->on_cpu, begin); begin < end;
         piece++) {
        const uint64_t first = (begin - piece->first_chunk) * CHUNK_ELEMENTS;
        const uint64_t count = min_u64((end - begin) * CHUNK_ELEMENTS, piece->slice->count - first);
        if (piece->slice->segment == NO_SEGMENT)
            run(pass, piece, first, count);
        else
            run_in_segment(pass, piece, first, count);
        begin += divide_up(count, CHUNK_ELEMENTS);
    }
}

static void count_chunks(struct cpu_pass *pass) {
    const struct pieces *pieces = &pass->work->on_cpu;
    for (uint32_t i = 0; i < pass->work->memory->cuts.count.segments; i++)
        pass->chunks_left[i] = 0;
    for (const struct piece *piece = pieces->all; piece < pieces->all + pieces->count; piece++)
        if (piece->slice->segment != NO_SEGMENT)
            pass->chunks_left[piece->slice->segment] +=
                divide_up(piece->slice->count, CHUNK_ELEMENTS);
}

bool cpu_pass_run(struct cpu_pass *pass, enum pass_kind kind) {
    pass->kind = kind;
    pass->abandoned = false;
    if (kind == PASS_UPDATE && pass->work->memory->cuts.count.segments)
        count_chunks(pass);
    workers_run(pass->workers, pass->work->on_cpu.chunk_count, CHUNKS_PER_CLAIM, visit_chunks,
                pass);
    return !pass->abandoned;
}
