#include "daemon/runner/cpu_pass.h"

#include "common/crash.h"

/* Elements [first, first + count) of a piece. */
static void run(const struct cpu_pass *pass, const struct piece *piece, uint64_t first,
                uint64_t count, struct bookmark bookmark) {
    const struct work *work = pass->work;
    const struct buffers buffers = memory_buffers(work->memory, piece->slice);
    if (pass->kind == PASS_UPDATE) {
        const struct update update = work_update(work, piece, &buffers, first);
        kernel_update_once(pass->isa, work->memory->rule, &update, count, bookmark);
    } else if (pass->kind == PASS_ACCUMULATE) {
        const struct gradient gradient = work_gradient(work, piece, &buffers, first);
        float *sum = work_sum(piece, &buffers, first);
        if (sum)
            kernel_accumulate_once(pass->isa, &gradient, sum, count, bookmark);
    } else {
        for (uint64_t i = first; i < first + count; i += CHUNK_ELEMENTS) {
            const struct gradient gradient = work_gradient(work, piece, &buffers, i);
            piece->sums[i / CHUNK_ELEMENTS] = kernel_sum_squares(
                pass->isa, &gradient, min_u64(CHUNK_ELEMENTS, first + count - i));
        }
    }
}

static void run_in_segment(struct cpu_pass *pass, const struct piece *piece, uint64_t first,
                           uint64_t count, struct bookmark bookmark) {
    const uint32_t segment = piece->slice->segment;
    if (pass->abandoned || !trainer_await(pass->trainer, segment + 1)) {
        pass->abandoned = true;
        return;
    }
    run(pass, piece, first, count, bookmark);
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

static struct journal *journal_with_chunk(const struct work *work, uint64_t chunk) {
    return &work->memory->control->commit.journals[chunk / work->claim_chunks];
}

/* One claim. */
static void visit_chunks(void *context, uint64_t begin, uint64_t end) {
    struct cpu_pass *pass = context;
    struct journal *journal = journal_with_chunk(pass->work, begin);
    for (const struct piece *piece = piece_with_chunk(&pass->work->on_cpu, begin); begin < end;
         piece++) {
        const uint64_t first = (begin - piece->first_chunk) * CHUNK_ELEMENTS;
        const uint64_t count = min_u64((end - begin) * CHUNK_ELEMENTS, piece->slice->count - first);
        const struct bookmark bookmark = {journal, begin * CHUNK_ELEMENTS};
        if (piece->slice->segment == NO_SEGMENT)
            run(pass, piece, first, count, bookmark);
        else
            run_in_segment(pass, piece, first, count, bookmark);
        begin += divide_up(count, CHUNK_ELEMENTS);
        crash_point(pass->kind == PASS_INSPECT ? "inspecting" : "applying");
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

void cpu_pass_reset(const struct cpu_pass *pass) {
    const struct work *work = pass->work;
    for (uint64_t chunk = 0; chunk < work->on_cpu.chunk_count; chunk += work->claim_chunks)
        journal_reset(journal_with_chunk(work, chunk));
}

bool cpu_pass_run(struct cpu_pass *pass, enum pass_kind kind) {
    pass->kind = kind;
    pass->abandoned = false;
    if (kind == PASS_UPDATE && pass->work->memory->cuts.count.segments)
        count_chunks(pass);
    workers_run(pass->workers, pass->work->on_cpu.chunk_count, pass->work->claim_chunks,
                visit_chunks, pass);
    return !pass->abandoned;
}
