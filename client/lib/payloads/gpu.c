/* Encoding and decoding on a GPU. The kernels need no help from the host on the way, so a call
 * waits once for its result, and decoding once more for the header. */
#include <string.h>

#include "client/lib/payloads/coder.h"
#include "common/util.h"
#include "kernels/sparse/format.h"

/* What a coder's table holds. */
struct report {
    struct cuda_payload_result result;
    uint8_t header[SPARSE_HEADER_SIZE];
};

static gradd_code enter(gradd_payload_coder *coder, gradd_error *error) {
    if (coder->process != getpid())
        return FAIL(error, GRADD_FAILED_PRECONDITION,
                    "this coder belongs to the process that forked this one; start processes that "
                    "use a GPU with \"spawn\"");
    pthread_mutex_lock(&coder->lock);
    gpu_enter(coder->gpu);
    return GRADD_OK;
}

static void leave(gradd_payload_coder *coder) {
    gpu_leave(coder->gpu);
    pthread_mutex_unlock(&coder->lock);
}

/* Scratch only grows. Every call waits for its kernels, so none is still using the old one. */
static gradd_code reserve(gradd_payload_coder *coder, uint64_t scratch, gradd_error *error) {
    TRY(gpu_table_reserve(coder->gpu, &coder->report, sizeof(struct report), error));
    if (scratch <= coder->scratch.size)
        return GRADD_OK;
    gpu_block_free(coder->gpu, &coder->scratch);
    return gpu_block_create(coder->gpu, scratch, &coder->scratch, NULL, error);
}

static struct cuda_payload_result *cleared_result(struct payload_call call) {
    struct cuda_payload_result *result = (void *)call.coder->report.device.base;
    gpu_fill(call.coder->gpu, call.stream, result, 0, sizeof *result);
    return result;
}

static gradd_code fetch(struct payload_call call, void *to, const void *from, uint64_t size,
                        gradd_error *error) {
    gpu_download(call.coder->gpu, call.stream, to, from, size);
    gpu_stream_finish(call.coder->gpu, call.stream);
    return gpu_check(call.coder->gpu, error);
}

static gradd_code run_encoding(struct payload_call call, struct sparse_encoding encoding,
                               uint8_t *out, struct payload_outcome *outcome, gradd_error *error) {
    const struct sparse_codec *codec = encoding.codec;
    const uint64_t chunks = codec->select ? chunks_in(encoding.elements) : 0;
    const uint64_t blocks =
        codec->settings & USES_BLOCKS ? sparse_block_count(&encoding.blocks) : 0;
    const uint64_t masks_at = chunks * sizeof(uint64_t);
    const uint64_t flags_at = masks_at + chunks * CHUNK_ELEMENTS / 8;
    TRY(reserve(call.coder, max_u64(1, flags_at + divide_up(blocks, 8)), error));
    char *scratch = call.coder->scratch.base;
    encoding.flags = (uint8_t *)scratch + flags_at;
    const struct cuda_encoding work = {
        .encoding = encoding,
        .selection = codec->on_gpu,
        .exact = codec->exact,
        .dense = sparse_dense_header(&encoding),
        .out = out,
        .offsets = (void *)scratch,
        .masks = (void *)(scratch + masks_at),
        .result = cleared_result(call),
    };
    gpu_encode_payload(call.coder->gpu, call.stream, work, blocks);

    struct cuda_payload_result *result = &((struct report *)call.coder->report.host)->result;
    TRY(fetch(call, result, work.result, sizeof *result, error));
    const struct sparse_header sparse = {encoding.format, false, encoding.elements, result->size};
    *outcome = (struct payload_outcome){result->dense ? work.dense : sparse, result->kept,
                                        .non_finite = result->non_finite};
    return GRADD_OK;
}

static gradd_code run_decoding(struct payload_call call, const uint8_t *payload, uint64_t size,
                               struct payload_target target, struct payload_outcome *outcome,
                               gradd_error *error) {
    TRY(reserve(call.coder, 0, error));
    struct report *report = (void *)call.coder->report.host;
    TRY(fetch(call, report->header, payload, min_u64(size, sizeof report->header), error));
    outcome->problem = sparse_read_header(report->header, size, &outcome->header);
    if (outcome->problem)
        return GRADD_OK;

    const struct sparse_header header = outcome->header;
    TRY(reserve(call.coder, header.dense ? 0 : chunks_in(header.elements) * sizeof(uint64_t),
                error));
    const struct cuda_decoding work = {
        .header = header,
        .payload = payload,
        .out = target.elements == header.elements ? target.values : NULL,
        .dtype = target.dtype,
        .add = target.add,
        .offsets = (void *)call.coder->scratch.base,
        .result = cleared_result(call),
    };
    gpu_decode_payload(call.coder->gpu, call.stream, work);

    const struct cuda_payload_result *result = &report->result;
    TRY(fetch(call, &report->result, work.result, sizeof *result, error));
    outcome->kept = header.dense ? header.elements : result->kept;
    outcome->problem = payload_fault_text(result->walk_fault | result->index_fault);
    return GRADD_OK;
}

static gradd_code encode(struct payload_call call, struct sparse_encoding encoding, uint8_t *out,
                         struct payload_outcome *outcome, gradd_error *error) {
    TRY(enter(call.coder, error));
    const gradd_code code = run_encoding(call, encoding, out, outcome, error);
    leave(call.coder);
    return code;
}

static gradd_code decode(struct payload_call call, const uint8_t *payload, uint64_t size,
                         struct payload_target target, struct payload_outcome *outcome,
                         gradd_error *error) {
    TRY(enter(call.coder, error));
    const gradd_code code = run_decoding(call, payload, size, target, outcome, error);
    leave(call.coder);
    return code;
}

const struct payload_device payloads_on_gpu = {encode, decode};

void payloads_leave_gpu(gradd_payload_coder *coder) {
    gpu_enter(coder->gpu);
    gpu_block_free(coder->gpu, &coder->scratch);
    gpu_table_free(coder->gpu, &coder->report);
    gpu_leave(coder->gpu);
    gpu_release(coder->gpu);
}
