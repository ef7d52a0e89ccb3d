#include "daemon/runner/exchange/consignments.h"

#include <errno.h>

#include "common/crash.h"
#include "kernels/sparse/format.h"

/* No payload is larger than its values and this, which keeps the next one aligned. */
enum { HEADER_ROOM = 32, ALIGNMENT = 256 };
_Static_assert(HEADER_ROOM >= (int)SPARSE_HEADER_SIZE, "");

#define QUIET_NAN 0x7fc00000

/* `device->staging`, in either half. Each array has an entry for each run of each bay. */
struct ledger {
    struct cuda_payload_result *reports, *faults; /* of the encoder, and of the decoder */
    uint64_t *checksums, *found;                  /* by the sender, and by the receiver */
    struct cuda_range *ranges;                    /* two for each */
};

static uint64_t entry_count(const struct depot *depot) {
    return depot->bay_count * depot->most_runs;
}

static struct ledger ledger_at(const struct depot *depot, char *base) {
    const uint64_t count = entry_count(depot);
    struct cuda_payload_result *results = (void *)base;
    uint64_t *sums = (void *)(results + 2 * count);
    return (struct ledger){results, results + count, sums, sums + count,
                           (void *)(sums + 2 * count)};
}

static struct ledger on_host(const struct depot *depot) {
    return ledger_at(depot, depot->device->staging.host);
}

static struct ledger on_gpu(const struct depot *depot) {
    return ledger_at(depot, depot->device->staging.device.base);
}

/* Without the ranges. */
static uint64_t ledger_size(const struct depot *depot) {
    return 2 * entry_count(depot) * (sizeof(struct cuda_payload_result) + sizeof(uint64_t));
}

static uint64_t bay_size(const struct depot *depot, uint32_t bay) {
    const uint64_t elements = depot->elements[bay];
    return elements ? round_up(elements * sizeof(float) + depot->most_runs * HEADER_ROOM, ALIGNMENT)
                    : 0;
}

gradd_code depot_open(struct depot *depot, uint64_t extra_size, void **extra, gradd_error *error) {
    struct device *device = depot->device;
    uint64_t size = 0;
    for (uint32_t bay = 0; bay < depot->bay_count; bay++) {
        size += bay_size(depot, bay);
        depot->most_chunks = max_u64(depot->most_chunks, chunks_in(depot->elements[bay]));
    }
    /* A chunk's offset, its mask, and a flag for each of its blocks. */
    const uint64_t scratch =
        round_up(depot->most_chunks * (sizeof(uint64_t) + CHUNK_ELEMENTS / 4), ALIGNMENT);
    size += scratch + extra_size;
    TRY(gpu_table_reserve(device->gpu, &device->staging,
                          ledger_size(depot) + 2 * entry_count(depot) * sizeof(struct cuda_range),
                          error));
    if (size > device->payloads.size) {
        gpu_block_free(device->gpu, &device->payloads);
        TRY(gpu_block_create(device->gpu, size, &device->payloads, NULL, error));
    }
    depot->scratch = device->payloads.base;
    char *next = depot->scratch + scratch;
    for (uint32_t bay = 0; bay < depot->bay_count; next += bay_size(depot, bay++))
        depot->bays[bay] = next;
    *extra = next;
    return GRADD_OK;
}

void depot_begin(struct depot *depot, const struct lossy_coding *coding, uint32_t terms) {
    const struct device *device = depot->device;
    depot->coding = *coding;
    depot->coding.k = min_u64((uint64_t)coding->k * terms, CHUNK_ELEMENTS);
    depot->sent_count = depot->count = 0;
    gpu_fill(device->gpu, device->stream, device->staging.device.base, 0, ledger_size(depot));
}

#define FOR_EACH_RUN_OF(name, consignment)                                                         \
    for (const struct run *(name) = (consignment).runs.first; (name) < (consignment).runs.end;     \
         (name)++)

static uint64_t entry_of(const struct depot *depot, struct consignment what,
                         const struct run *run) {
    return what.bay * depot->most_runs + (uint64_t)(run - what.runs.first);
}

static uint8_t *payload_of(const struct depot *depot, struct consignment what,
                           const struct run *run) {
    return (uint8_t *)depot->bays[what.bay] + run->at * sizeof(float) +
           (run - what.runs.first) * HEADER_ROOM;
}

static struct sparse_encoding encoding_of(const struct depot *depot, const struct run *run,
                                          const float *values) {
    const struct lossy_coding exact = {sparse_codec_named("lossless"), .values = SPARSE_F32};
    return wire_encoding(run->part->carriage == CARRY_LOSSY ? &depot->coding : &exact, values,
                         run->count);
}

void depot_encode(struct depot *depot, struct consignment what, const float *values, float *left) {
    char *masks = depot->scratch + depot->most_chunks * sizeof(uint64_t);
    FOR_EACH_RUN_OF(run, what) {
        struct sparse_encoding encoding = encoding_of(depot, run, values + run->at);
        const struct sparse_codec *codec = encoding.codec;
        encoding.left = codec->exact ? NULL : left + run->at;
        encoding.flags = (uint8_t *)masks + depot->most_chunks * CHUNK_ELEMENTS / 8;
        const struct cuda_encoding work = {
            .encoding = encoding,
            .selection = codec->on_gpu,
            .exact = codec->exact,
            .dense = sparse_dense_header(&encoding),
            .out = payload_of(depot, what, run),
            .offsets = (void *)depot->scratch,
            .masks = (void *)masks,
            .result = on_gpu(depot).reports + entry_of(depot, what, run),
        };
        gpu_encode_payload(depot->device->gpu, depot->device->stream, work,
                           codec->settings & USES_BLOCKS ? sparse_block_count(&encoding.blocks)
                                                         : 0);
    }
}

void depot_expect(struct depot *depot, struct consignment what) {
    if (what.runs.first)
        depot->listed[depot->count++] = what;
}

void depot_send(struct depot *depot, struct consignment what) {
    depot_expect(depot, what);
    depot->sent_count = depot->count;
}

/* ---- The trade ---- */

static void post(const struct depot *depot, uint32_t listed, void *data, uint64_t size) {
    struct engine *engine = depot->engine;
    const uint32_t peer = depot->listed[listed].peer;
    if (size && listed < depot->sent_count)
        engine->type->send(engine, 0, peer, 0, data, size);
    else if (size)
        engine->type->receive(engine, 0, peer, 0, data, size);
}

/* The consignment's entries of one of the ledger's arrays. */
static void post_entries(const struct depot *depot, uint32_t listed, void *array, uint64_t size) {
    const struct consignment what = depot->listed[listed];
    post(depot, listed, (char *)array + entry_of(depot, what, what.runs.first) * size,
         (uint64_t)(what.runs.end - what.runs.first) * size);
}

/* Waits for the stream, and for the ledger as it is then. */
static gradd_code read_ledger(const struct depot *depot, gradd_error *error) {
    const struct device *device = depot->device;
    struct engine *engine = depot->engine;
    gpu_download(device->gpu, device->stream, device->staging.host, device->staging.device.base,
                 ledger_size(depot));
    engine->type->collectives->seal(engine, 0);
    return engine->type->finish(engine, 0, error);
}

static gradd_code damaged(const struct depot *depot, struct consignment what, const struct run *run,
                          const char *problem, gradd_error *error) {
    return FAIL(error, GRADD_PEER_LOST, "a payload of \"%.200s\" from member %u is damaged: %s",
                depot->device->memory->control->labels[run->part->tensor].name, what.peer, problem);
}

static struct cuda_payload_result report_of(const struct depot *depot, struct consignment what,
                                            const struct run *run) {
    return on_host(depot).reports[entry_of(depot, what, run)];
}

static struct sparse_header dense_header(const struct depot *depot, const struct run *run) {
    const struct sparse_encoding encoding = encoding_of(depot, run, NULL);
    return sparse_dense_header(&encoding);
}

static bool is_possible(struct cuda_payload_result report, uint64_t dense_size) {
    if (report.non_finite)
        return report.size == 0;
    return report.dense ? report.size == dense_size
                        : report.size > SPARSE_HEADER_SIZE && report.size < dense_size;
}

/* A checksum takes whole 16-bit words. */
static uint64_t size_on_wire(struct cuda_payload_result report) {
    return round_up(report.size, sizeof(uint16_t));
}

/* Of the listed consignments from `first` to `end`, each bay once. */
static void queue_checksums(const struct depot *depot, uint32_t first, uint32_t end,
                            uint64_t *sums) {
    const struct device *device = depot->device;
    struct cuda_range *ranges = on_host(depot).ranges;
    uint64_t count = 0;
    uint64_t blocks = 0;
    for (uint32_t i = first; i < end; i++) {
        const struct consignment what = depot->listed[i];
        if (i > first && what.bay == depot->listed[i - 1].bay)
            continue;
        FOR_EACH_RUN_OF(run, what) {
            const uint64_t entry = entry_of(depot, what, run);
            const uint64_t size = size_on_wire(report_of(depot, what, run));
            ranges[count++] =
                (struct cuda_range){on_gpu(depot).reports + entry,
                                    sizeof(struct cuda_payload_result), blocks++, sums + entry};
            if (size)
                ranges[count++] =
                    (struct cuda_range){payload_of(depot, what, run), size, blocks, sums + entry};
            blocks += cuda_range_blocks(size);
        }
    }
    gpu_upload(device->gpu, device->stream, on_gpu(depot).ranges, ranges, count * sizeof *ranges);
    gpu_fingerprint(device->gpu, device->stream, (struct cuda_ranges){on_gpu(depot).ranges, count},
                    blocks);
}

static gradd_code trade_reports(const struct depot *depot, gradd_error *error) {
    for (uint32_t i = 0; i < depot->count; i++)
        post_entries(depot, i, on_gpu(depot).reports, sizeof(struct cuda_payload_result));
    depot->engine->type->collectives->swap(depot->engine);
    TRY(read_ledger(depot, error));
    for (uint32_t i = depot->sent_count; i < depot->count; i++) {
        FOR_EACH_RUN_OF(run, depot->listed[i]) {
            struct cuda_payload_result report = report_of(depot, depot->listed[i], run);
            if (fault_point("report", EIO))
                report.size = ~report.size;
            if (!is_possible(report, dense_header(depot, run).size))
                return damaged(depot, depot->listed[i], run, "its size is wrong", error);
        }
    }
    return GRADD_OK;
}

static gradd_code trade_payloads(const struct depot *depot, gradd_error *error) {
    const struct device *device = depot->device;
    struct engine *engine = depot->engine;
    queue_checksums(depot, 0, depot->sent_count, on_gpu(depot).checksums);
    if (depot->sent_count && fault_point("payload", EIO))
        gpu_fill(device->gpu, device->stream,
                 payload_of(depot, depot->listed[0], depot->listed[0].runs.first) +
                     SPARSE_HEADER_SIZE,
                 0x55555555, sizeof(uint32_t));
    for (uint32_t i = 0; i < depot->count; i++) {
        const struct consignment what = depot->listed[i];
        post_entries(depot, i, on_gpu(depot).checksums, sizeof(uint64_t));
        FOR_EACH_RUN_OF(run, what) {
            post(depot, i, payload_of(depot, what, run), size_on_wire(report_of(depot, what, run)));
            if (i < depot->sent_count && !engine->near[what.peer])
                depot->exchange->dense_bytes += run->count * sizeof(float);
        }
    }
    engine->type->collectives->seal(engine, 0);
    return engine->type->finish(engine, 0, error);
}

gradd_code depot_trade(struct depot *depot, gradd_error *error) {
    TRY(trade_reports(depot, error));
    TRY(trade_payloads(depot, error));
    queue_checksums(depot, depot->sent_count, depot->count, on_gpu(depot).found);
    TRY(read_ledger(depot, error));
    const struct ledger ledger = on_host(depot);
    for (uint32_t i = depot->sent_count; i < depot->count; i++) {
        FOR_EACH_RUN_OF(run, depot->listed[i]) {
            const uint64_t entry = entry_of(depot, depot->listed[i], run);
            if (ledger.found[entry] != ledger.checksums[entry])
                return damaged(depot, depot->listed[i], run, "its checksum is wrong", error);
        }
    }
    return GRADD_OK;
}

/* ---- Decoding ---- */

static void decode(const struct depot *depot, struct cuda_decoding work) {
    work.dtype = DTYPE_F32;
    work.offsets = (void *)depot->scratch;
    gpu_decode_payload(depot->device->gpu, depot->device->stream, work);
}

void depot_decode(struct depot *depot, struct consignment what, float *out, bool add) {
    const struct device *device = depot->device;
    FOR_EACH_RUN_OF(run, what) {
        const struct cuda_payload_result report = report_of(depot, what, run);
        const struct sparse_header sparse = {encoding_of(depot, run, NULL).format, false,
                                             run->count, report.size};
        if (report.non_finite)
            gpu_fill(device->gpu, device->stream, out + run->at, QUIET_NAN,
                     run->count * sizeof *out);
        else
            decode(depot, (struct cuda_decoding){
                              report.dense ? dense_header(depot, run) : sparse,
                              payload_of(depot, what, run), out + run->at, .add = add,
                              .result = on_gpu(depot).faults + entry_of(depot, what, run)});
    }
}

/* They are the body of a dense payload, whose header no kernel reads. */
void depot_take_plain(struct depot *depot, const float *values, uint64_t count, float *out,
                      bool add) {
    const struct sparse_header header = {
        {SPARSE_F32, true}, true, count, SPARSE_HEADER_SIZE + count * sizeof *values};
    decode(depot, (struct cuda_decoding){header, (const uint8_t *)values - SPARSE_HEADER_SIZE, out,
                                         .add = add, .result = on_gpu(depot).faults});
}

gradd_code depot_end(struct depot *depot, gradd_error *error) {
    TRY(read_ledger(depot, error));
    for (uint32_t i = 0; i < depot->count; i++) {
        FOR_EACH_RUN_OF(run, depot->listed[i]) {
            const struct cuda_payload_result found =
                on_host(depot).faults[entry_of(depot, depot->listed[i], run)];
            if (found.walk_fault || found.index_fault)
                return damaged(depot, depot->listed[i], run,
                               payload_fault_text(found.walk_fault | found.index_fault), error);
        }
    }
    return GRADD_OK;
}
