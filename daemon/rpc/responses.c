#include "daemon/rpc/responses.h"

#include <grpc/support/alloc.h>
#include <string.h>

#include "common/servers.h"
#include "common/text.h"
#include "daemon/jobs/checkpoints.h"

#define RESPOND(call, KIND, kind, message)                                                         \
    do {                                                                                           \
        Gradd__V1__Response response = GRADD__V1__RESPONSE__INIT;                                  \
        response.kind_case = GRADD__V1__RESPONSE__KIND_##KIND;                                     \
        response.kind = (message);                                                                 \
        call_respond((call), &response.base);                                                      \
    } while (0)

void respond_error(struct call *call, const gradd_error *error) {
    Gradd__V1__Error message = GRADD__V1__ERROR__INIT;
    message.code = error->code;
    message.message = (char *)error->message;
    RESPOND(call, ERROR, error, &message);
}

void respond_done(struct call *call) {
    Gradd__V1__Done message = GRADD__V1__DONE__INIT;
    RESPOND(call, DONE, done, &message);
}

void respond_data(struct call *call, const void *data, size_t size) {
    Gradd__V1__Data message = GRADD__V1__DATA__INIT;
    message.data = (ProtobufCBinaryData){size, (uint8_t *)data};
    RESPOND(call, DATA, data, &message);
}

static Gradd__V1__Span span_message(struct span span) {
    Gradd__V1__Span message = GRADD__V1__SPAN__INIT;
    message.offset = span.offset;
    message.size = span.size;
    return message;
}

/* `record` is storage for the message to point at. */
static Gradd__V1__Progress progress_message(const struct job *job, const struct progress *progress,
                                            Gradd__V1__Span *record) {
    Gradd__V1__Progress message = GRADD__V1__PROGRESS__INIT;
    *record = span_message(progress->record);
    message.record = record->size ? record : NULL;
    message.completed_steps = progress->completed_steps;
    message.completed_updates = progress->completed_updates;
    message.loss_scale = progress->loss_scale;
    message.good_updates = progress->good_updates;
    message.accumulated_steps = progress->accumulated_steps;
    message.accumulated_overflow = progress->accumulated_overflow != 0;
    const struct team_record *team = &job->control->team;
    message.rank = team->joined ? team->rank : 0;
    message.world_size = team->joined ? team->world_size : 1;
    return message;
}

void respond_opened(struct call *call, const struct job *job) {
    Gradd__V1__Span record;
    Gradd__V1__Progress progress = progress_message(job, &job->progress, &record);
    Gradd__V1__Opened message = GRADD__V1__OPENED__INIT;
    message.name = (char *)job->name;
    message.id = (ProtobufCBinaryData){JOB_ID_SIZE, (uint8_t *)job->id};
    message.resumed = job->resumed;
    message.replica = job_is_replica(&job->config);
    message.step_timeout = job->config.team.step_timeout;
    message.sparse = job->config.sparse.enabled != 0;
    message.disk_files = job->spilling.file_count;
    message.progress = &progress;
    char *hypers[RULE_MAX_HYPERS];
    message.hypers = hypers;
    for (const struct hyper_spec *spec = job->catalog.rule->hypers; spec->name; spec++)
        hypers[message.n_hypers++] = (char *)spec->name;
    if (job->ticket_valid)
        message.ticket = (ProtobufCBinaryData){TICKET_SIZE, (uint8_t *)job->ticket};
    RESPOND(call, OPENED, opened, &message);
}

void respond_restored(struct call *call, const struct job *job) {
    Gradd__V1__Span record;
    Gradd__V1__Progress progress = progress_message(job, &job->progress, &record);
    RESPOND(call, RESTORED, restored, &progress);
}

void respond_standing(struct call *call, const struct job *job) {
    const struct team_record *team = &job->control->team;
    Gradd__V1__Standing standing = GRADD__V1__STANDING__INIT;
    standing.situation = (Gradd__V1__Situation)team->outlook.situation;
    standing.newest_steps = team->outlook.newest_steps;
    standing.resumable = job->progress.resumable != 0;
    standing.behind = team->outlook.behind != 0;
    standing.record_size = team->outlook.record_size;
    standing.donor = team->outlook.donor;
    standing.held_begin = (double)team_holding(team).begin / WHOLE_HOLDING;
    standing.held_end = (double)team_holding(team).end / WHOLE_HOLDING;
    standing.served = team_guests_share(&job->config.team);
    Gradd__V1__Span record;
    Gradd__V1__Progress progress = progress_message(job, &job->progress, &record);
    progress.standing = &standing;
    RESPOND(call, RESTORED, restored, &progress);
}

void respond_placed(struct call *call, const struct job *job) {
    Gradd__V1__Placed message = GRADD__V1__PLACED__INIT;
    message.resident = job->residence.resident;
    RESPOND(call, PLACED, placed, &message);
}

void respond_unplaced(struct call *call) {
    Gradd__V1__Done message = GRADD__V1__DONE__INIT;
    RESPOND(call, UNPLACED, unplaced, &message);
}

void respond_reserved(struct call *call, const struct job *job) {
    Gradd__V1__Span message = span_message(job->records);
    RESPOND(call, RESERVED, reserved, &message);
}

void respond_row_room(struct call *call, const struct job *job) {
    Gradd__V1__RowRoom message = GRADD__V1__ROW_ROOM__INIT;
    message.offset = job->row_room.span.offset;
    message.size = job->row_room.span.size;
    message.rows = job->row_room.rows;
    RESPOND(call, ROW_ROOM, row_room, &message);
}

static Gradd__V1__OnDisk on_disk_message(uint64_t file, struct span span) {
    Gradd__V1__OnDisk message = GRADD__V1__ON_DISK__INIT;
    message.file = (uint32_t)file;
    message.offset = span.offset;
    message.size = span.size;
    return message;
}

void respond_lent(struct call *call, const void *runs, size_t size) {
    Gradd__V1__Lent message = GRADD__V1__LENT__INIT;
    message.n_runs = size / sizeof(struct spilled_run);
    Gradd__V1__OnDisk *all = gpr_malloc(message.n_runs * sizeof *all);
    message.runs = gpr_malloc(message.n_runs * sizeof(Gradd__V1__OnDisk *));
    for (size_t i = 0; i < message.n_runs; i++) {
        struct spilled_run run;
        memcpy(&run, (const char *)runs + i * sizeof run, sizeof run);
        all[i] = on_disk_message(run.disk, (struct span){run.offset, run.size});
        message.runs[i] = &all[i];
    }
    RESPOND(call, LENT, lent, &message);
    gpr_free(message.runs);
    gpr_free(all);
}

void respond_scratch(struct call *call, const struct job *job) {
    const struct scratch_command scratch = job->command.scratch;
    Gradd__V1__OnDisk message = on_disk_message(excess(scratch.file, 1), scratch.span);
    RESPOND(call, SCRATCH, scratch, &message);
}

static Gradd__V1__Checkpoints checkpoints_message(struct job *job, struct checkpoint_news *news) {
    job_checkpoint_news(job, news);
    Gradd__V1__Checkpoints message = GRADD__V1__CHECKPOINTS__INIT;
    message.started = news->started;
    message.finished = news->finished;
    message.failed = news->failed;
    message.step = news->step;
    message.path = news->path;
    message.failure = news->failure;
    return message;
}

void respond_checkpoints(struct call *call, struct job *job) {
    struct checkpoint_news news;
    Gradd__V1__Checkpoints message = checkpoints_message(job, &news);
    RESPOND(call, CHECKPOINTS, checkpoints, &message);
}

void respond_found(struct call *call, const void *data, size_t size) {
    struct found_checkpoint raw = {0};
    struct found_checkpoint shown;
    memcpy(&raw, data, min_u64(size, sizeof raw));
    text_printable_from(shown.path, sizeof shown.path, raw.path, sizeof raw.path);
    text_printable_from(shown.skipped, sizeof shown.skipped, raw.skipped, sizeof raw.skipped);
    Gradd__V1__Found message = GRADD__V1__FOUND__INIT;
    message.path = shown.path;
    message.completed_steps = raw.completed_steps;
    message.record_size = raw.record_size;
    message.skipped = shown.skipped;
    message.run = raw.run;
    message.held_begin = (double)raw.holding.begin / WHOLE_HOLDING;
    message.held_end = (double)raw.holding.end / WHOLE_HOLDING;
    RESPOND(call, FOUND, found, &message);
}

void respond_stepped(struct call *call, struct job *job) {
    const struct decision *decision = &job->last_decision;
    Gradd__V1__Span record;
    Gradd__V1__Progress progress = progress_message(job, &decision->after, &record);
    Gradd__V1__Stepped message = GRADD__V1__STEPPED__INIT;
    struct checkpoint_news news;
    Gradd__V1__Checkpoints checkpoints = checkpoints_message(job, &news);
    message.checkpoints = news.started ? &checkpoints : NULL;
    message.updated = decision->action == STEP_UPDATE;
    message.skipped = decision->action == STEP_SKIP;
    message.inspected = decision->inspected != 0;
    message.grad_norm = decision->grad_norm;
    message.progress = &progress;
    RESPOND(call, STEPPED, stepped, &message);
}

void respond_hosted(struct call *call, const struct job *job) {
    struct team_place place = job->control->team.place;
    Gradd__V1__Hosted message = GRADD__V1__HOSTED__INIT;
    message.port = place.port;
    message.secret = (ProtobufCBinaryData){sizeof place.secret, place.secret};
    RESPOND(call, HOSTED, hosted, &message);
}

void respond_processed(struct call *call, const struct job *job, uint32_t tensor) {
    const struct sparse_ledger *ledger = sparse_current(&job->control->sparse[tensor]);
    Gradd__V1__Span record;
    Gradd__V1__Progress progress = progress_message(job, &job->progress, &record);
    Gradd__V1__Processed message = GRADD__V1__PROCESSED__INIT;
    message.size = min_u64(ledger->size, payload_room(&job->catalog.tensors[tensor].record));
    message.dense = ledger->dense != 0;
    message.progress = &progress;
    RESPOND(call, PROCESSED, processed, &message);
}

Gradd__V1__Dtype dtype_message(enum dtype dtype) {
    static const Gradd__V1__Dtype wire[DTYPE_COUNT] = {
        [DTYPE_F32] = GRADD__V1__DTYPE__DTYPE_FLOAT32,
        [DTYPE_BF16] = GRADD__V1__DTYPE__DTYPE_BFLOAT16,
        [DTYPE_F16] = GRADD__V1__DTYPE__DTYPE_FLOAT16,
    };
    return wire[dtype];
}

static Gradd__V1__Dtype buffer_dtype(const struct rule *rule, const struct tensor_record *tensor,
                                     enum buffer buffer) {
    if (buffer == BUFFER_WEIGHTS || buffer == BUFFER_GRADIENT)
        return dtype_message(buffer == BUFFER_WEIGHTS ? tensor->dtype : tensor->gradient_dtype);
    if (buffer == BUFFER_MASTER && tensor->dtype == DTYPE_BF16)
        return GRADD__V1__DTYPE__DTYPE_INT16;
    if (buffer >= BUFFER_SCALES || buffer == BUFFER_PATTERNS || buffer == BUFFER_PAYLOAD)
        return GRADD__V1__DTYPE__DTYPE_UINT8;
    if (buffer >= BUFFER_SLOT && tensor->state == STATE_BF16)
        return GRADD__V1__DTYPE__DTYPE_BFLOAT16;
    if (buffer >= BUFFER_SLOT && tensor->state == STATE_INT8)
        return rule->squares >> (buffer - BUFFER_SLOT) & 1 ? GRADD__V1__DTYPE__DTYPE_UNSIGNED_CODE
                                                           : GRADD__V1__DTYPE__DTYPE_SIGNED_CODE;
    return buffer_is_count(buffer) ? GRADD__V1__DTYPE__DTYPE_FLOAT64
                                   : GRADD__V1__DTYPE__DTYPE_FLOAT32;
}

struct layout {
    Gradd__V1__TensorLayout message;
    Gradd__V1__Buffer buffers[BUFFER_COUNT];
    Gradd__V1__Buffer *list[BUFFER_COUNT];
};

static void describe_layout(const struct catalog *catalog, uint32_t number, struct layout *out) {
    const struct tensor_record *tensor = &catalog->tensors[number].record;
    gradd__v1__tensor_layout__init(&out->message);
    out->message.tensor = number;
    out->message.buffers = out->list;
    out->message.held_first = tensor->held_first;
    out->message.held_count = tensor->held_count;
    for (enum buffer buffer = 0; buffer < BUFFER_COUNT; buffer++) {
        if (!buffer_in(tensor->placed, buffer))
            continue;
        Gradd__V1__Buffer *message = out->list[out->message.n_buffers++] = &out->buffers[buffer];
        gradd__v1__buffer__init(message);
        message->name = (char *)catalog_buffer_name(catalog, tensor, buffer);
        message->dtype = buffer_dtype(catalog->rule, tensor, buffer);
        message->size = buffer_size(tensor, buffer);
        message->region = (Gradd__V1__Region)buffer_region(buffer);
        message->offset =
            catalog->staged.span[buffer_region(buffer)].offset + tensor->offset[buffer];
    }
}

void respond_declared(struct call *call, const struct job *job) {
    const struct extent *extent = &job->catalog.staged;
    /* The tensors are already the job's, so this cannot be refused any more. gRPC needs as much
     * again to send it, and its allocator stops the daemon if that is not to be had. */
    struct layout *layouts = gpr_malloc(extent->tensor_count * sizeof *layouts);
    Gradd__V1__TensorLayout **list =
        gpr_malloc(extent->tensor_count * sizeof(Gradd__V1__TensorLayout *));
    for (uint32_t i = 0; i < extent->tensor_count; i++) {
        describe_layout(&job->catalog, extent->first_tensor + i, &layouts[i]);
        list[i] = &layouts[i].message;
    }
    Gradd__V1__Extent spans[REGION_COUNT];
    Gradd__V1__Extent *span_list[REGION_COUNT];
    for (enum region region = 0; region < REGION_COUNT; region++) {
        gradd__v1__extent__init(span_list[region] = &spans[region]);
        spans[region].offset = extent->span[region].offset;
        spans[region].size = extent->span[region].size;
    }
    Gradd__V1__GpuLayout gpu = GRADD__V1__GPU_LAYOUT__INIT;
    gpu.pooled = extent->home == HOME_POOL;
    gpu.segment_elements = job->config.gpu.segment_elements;
    gpu.stream_count = (uint32_t)job->config.gpu.stream_count;
    gpu.release_gradients = job->config.gpu.release_gradients != 0;
    Gradd__V1__Declared message = GRADD__V1__DECLARED__INIT;
    message.gpu = extent->home == HOME_HOST ? NULL : &gpu;
    message.n_tensors = extent->tensor_count;
    message.tensors = list;
    message.n_extents = extent->tensor_count ? REGION_COUNT : 0;
    message.extents = span_list;
    RESPOND(call, DECLARED, declared, &message);
    gpr_free(list);
    gpr_free(layouts);
}
