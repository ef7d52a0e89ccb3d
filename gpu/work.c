/* Streams, events, copies and kernels. */
#include <stdio.h>
#include <string.h>

#include "common/util.h"
#include "gpu/context.h"
#include "kernels/rules/list.h"

/* The build makes it from kernels/cuda/. */
extern const unsigned long long gradd_fatbin[];

#define UPDATE_NAMES(name, body) "gradd_update_" #name, "gradd_update_small_" #name,
static const char *const kernel_names[] = {"gradd_accumulate",
                                           "gradd_sum_squares",
                                           "gradd_sift_measure",
                                           "gradd_sift_split",
                                           "gradd_fingerprint",
                                           "gradd_stage",
                                           "gradd_encode",
                                           "gradd_decode",
                                           "gradd_payload_mark",
                                           "gradd_payload_measure",
                                           "gradd_payload_place",
                                           "gradd_payload_write",
                                           "gradd_payload_walk",
                                           "gradd_payload_check",
                                           "gradd_payload_read",
                                           "gradd_matrix_norm",
                                           "gradd_matrix_pad",
                                           "gradd_matrix_unpad",
                                           FOR_EACH_RULE(UPDATE_NAMES)};
_Static_assert(COUNT_OF(kernel_names) <= MAX_KERNELS, "struct gpu holds every kernel");

gpu_stream gpu_stream_create(struct gpu *gpu) {
    CUstream stream;
    return CALL(gpu, cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING) ? stream : NULL;
}

void gpu_stream_destroy(struct gpu *gpu, gpu_stream stream) {
    (void)gpu;
    if (stream)
        driver.cuStreamDestroy(stream);
}

/* Even after a failure, because what was queued before it may still be running. */
void gpu_stream_finish(struct gpu *gpu, gpu_stream stream) {
    gpu_note(gpu, driver.cuStreamSynchronize(stream), "cuStreamSynchronize");
}

void gpu_stream_wait(struct gpu *gpu, gpu_stream stream, gpu_event event) {
    (void)CALL(gpu, cuStreamWaitEvent, stream, event, CU_EVENT_WAIT_DEFAULT);
}

gpu_event gpu_event_create(struct gpu *gpu, bool timed) {
    CUevent event;
    const unsigned flags = timed ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING;
    return CALL(gpu, cuEventCreate, &event, flags) ? event : NULL;
}

void gpu_event_destroy(struct gpu *gpu, gpu_event event) {
    (void)gpu;
    if (event)
        driver.cuEventDestroy(event);
}

void gpu_event_record(struct gpu *gpu, gpu_event event, gpu_stream stream) {
    (void)CALL(gpu, cuEventRecord, event, stream);
}

bool gpu_event_done(struct gpu *gpu, gpu_event event) {
    if (gpu->failure.code != GRADD_OK)
        return false;
    const CUresult result = driver.cuEventQuery(event);
    return result != CUDA_ERROR_NOT_READY && gpu_note(gpu, result, "cuEventQuery");
}

double gpu_seconds_between(struct gpu *gpu, gpu_event start, gpu_event end) {
    float milliseconds;
    return CALL(gpu, cuEventElapsedTime, &milliseconds, start, end) ? milliseconds * 1e-3 : 0;
}

void gpu_upload(struct gpu *gpu, gpu_stream stream, void *device, const void *host, uint64_t size) {
    (void)(size && CALL(gpu, cuMemcpyHtoDAsync, device_address(device), host, size, stream));
}

void gpu_download(struct gpu *gpu, gpu_stream stream, void *host, const void *device,
                  uint64_t size) {
    (void)(size && CALL(gpu, cuMemcpyDtoHAsync, host, device_address(device), size, stream));
}

void gpu_copy(struct gpu *gpu, gpu_stream stream, void *to, const void *from, uint64_t size) {
    (void)(size &&
           CALL(gpu, cuMemcpyDtoDAsync, device_address(to), device_address(from), size, stream));
}

void gpu_fill(struct gpu *gpu, gpu_stream stream, void *device, uint32_t pattern, uint64_t size) {
    const CUdeviceptr address = device_address(device);
    if (size && (address | size) % sizeof pattern)
        (void)CALL(gpu, cuMemsetD8Async, address, (unsigned char)pattern, size, stream);
    else if (size)
        (void)CALL(gpu, cuMemsetD32Async, address, pattern, size / sizeof pattern, stream);
}

static gradd_code check_loaded(CUresult result, const char *call, gradd_error *error) {
    if (result == CUDA_SUCCESS)
        return GRADD_OK;
    const gradd_code code =
        result == CUDA_ERROR_OUT_OF_MEMORY ? GRADD_RESOURCE_EXHAUSTED : GRADD_UNIMPLEMENTED;
    driver_describe(result, call, code, error);
    return code;
}

/* The driver loads a kernel only when it is looked up, and needs memory for that. By the first
 * launch the GPU may be full, and the failure would end the job. */
gradd_code gpu_load_kernels(struct gpu *gpu, gradd_error *error) {
    TRY(check_loaded(driver.cuModuleLoadData(&gpu->module, gradd_fatbin), "cuModuleLoadData",
                     error));
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; i < COUNT_OF(kernel_names) && result == CUDA_SUCCESS; i++)
        result = driver.cuModuleGetFunction(&gpu->kernels[i], gpu->module, kernel_names[i]);
    if (result != CUDA_SUCCESS)
        driver.cuModuleUnload(gpu->module);
    return check_loaded(result, "cuModuleGetFunction", error);
}

/* Null, which no launch accepts, for one that the list lacks. */
static CUfunction find_kernel(const struct gpu *gpu, const char *name) {
    for (size_t i = 0; i < COUNT_OF(kernel_names); i++)
        if (strcmp(kernel_names[i], name) == 0)
            return gpu->kernels[i];
    return NULL;
}

/* No GPU holds enough elements for a grid of 2^31 blocks, which is the driver's limit. */
static void launch(struct gpu *gpu, gpu_stream stream, const char *name, uint64_t blocks,
                   void *argument) {
    if (!blocks)
        return;
    CUfunction function = find_kernel(gpu, name);
    (void)CALL(gpu, cuLaunchKernel, function, (unsigned)blocks, 1, 1, CUDA_BLOCK_THREADS, 1, 1, 0,
               stream, &argument, NULL);
}

void gpu_update(struct gpu *gpu, gpu_stream stream, const struct rule *rule,
                enum state_format format, struct cuda_pass pass) {
    char name[64];
    (void)snprintf(name, sizeof name, "gradd_update_%s%s", format == STATE_FP32 ? "" : "small_",
                   rule->name);
    launch(gpu, stream, name, cuda_update_blocks(pass.chunk_count), &pass);
}

void gpu_accumulate(struct gpu *gpu, gpu_stream stream, struct cuda_pass pass) {
    launch(gpu, stream, "gradd_accumulate", cuda_accumulate_blocks(pass.chunk_count), &pass);
}

void gpu_sum_squares(struct gpu *gpu, gpu_stream stream, struct cuda_pass pass) {
    launch(gpu, stream, "gradd_sum_squares", cuda_sum_squares_blocks(pass.chunk_count), &pass);
}

void gpu_sift_measure(struct gpu *gpu, gpu_stream stream, struct cuda_sifting sifting) {
    launch(gpu, stream, "gradd_sift_measure", sifting.chunk_count, &sifting);
}

void gpu_sift_split(struct gpu *gpu, gpu_stream stream, struct cuda_sifting sifting) {
    launch(gpu, stream, "gradd_sift_split", sifting.chunk_count, &sifting);
}

void gpu_fingerprint(struct gpu *gpu, gpu_stream stream, struct cuda_ranges ranges,
                     uint64_t blocks) {
    launch(gpu, stream, "gradd_fingerprint", blocks, &ranges);
}

void gpu_encode(struct gpu *gpu, gpu_stream stream, struct coding coding) {
    launch(gpu, stream, "gradd_encode", cuda_codec_blocks(coding.count), &coding);
}

void gpu_decode(struct gpu *gpu, gpu_stream stream, struct coding coding) {
    launch(gpu, stream, "gradd_decode", cuda_codec_blocks(coding.count), &coding);
}

void gpu_stage(struct gpu *gpu, gpu_stream stream, struct cuda_staging staging) {
    launch(gpu, stream, "gradd_stage", cuda_range_blocks(staging.from.size), &staging);
}

void gpu_pad_matrix(struct gpu *gpu, gpu_stream stream, struct cuda_matrix work) {
    launch(gpu, stream, "gradd_matrix_norm", 1, &work);
    launch(gpu, stream, "gradd_matrix_pad",
           cuda_matrix_blocks(work.padded_rows, work.padded_columns), &work);
}

void gpu_unpad_matrix(struct gpu *gpu, gpu_stream stream, struct cuda_matrix work) {
    launch(gpu, stream, "gradd_matrix_unpad", cuda_matrix_blocks(work.rows, work.columns), &work);
}

void gpu_encode_payload(struct gpu *gpu, gpu_stream stream, struct cuda_encoding work,
                        uint64_t blocks) {
    const uint64_t chunks = divide_up(work.encoding.elements, CHUNK_ELEMENTS);
    launch(gpu, stream, "gradd_payload_mark", divide_up(blocks, CUDA_MARK_BLOCKS), &work);
    launch(gpu, stream, "gradd_payload_measure", chunks, &work);
    launch(gpu, stream, "gradd_payload_place", 1, &work);
    launch(gpu, stream, "gradd_payload_write", chunks, &work);
}

void gpu_decode_payload(struct gpu *gpu, gpu_stream stream, struct cuda_decoding work) {
    const uint64_t chunks = divide_up(work.header.elements, CHUNK_ELEMENTS);
    if (!work.header.dense) {
        launch(gpu, stream, "gradd_payload_walk", 1, &work);
        launch(gpu, stream, "gradd_payload_check", chunks, &work);
    }
    if (work.out)
        launch(gpu, stream, "gradd_payload_read", chunks, &work);
}
