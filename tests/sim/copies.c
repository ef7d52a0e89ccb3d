/* Copies and fills. Their addresses are checked when they are queued. */
#include <inttypes.h>
#include <string.h>

#include "tests/sim/parts.h"

static CUresult view(struct range range, bool write, void **out) {
    *out = device_view(context_current()->device, range, write);
    if (*out)
        return CUDA_SUCCESS;
    fault(CUDA_ERROR_ILLEGAL_ADDRESS,
          "a copy or fill %s %" PRIu64 " bytes at %#" PRIx64 ", which its device may not",
          write ? "writes" : "reads", range.size, range.start);
    return CUDA_ERROR_ILLEGAL_ADDRESS;
}

static CUresult check_host(struct range range, bool *pinned) {
    REQUIRE(range.start && !is_device_range(range), CUDA_ERROR_INVALID_VALUE);
    return pins_classify(range, pinned);
}

static void run_copy(const struct work *work, CUstream stream) {
    memcpy(work->copy.to, work->copy.from, work->to.size);
    if (!work->copy.counter)
        return;
    *work->copy.counter += work->to.size;
    if (!stream->has_copied && stream != stream->object.context->null_stream)
        counters.copy_streams++;
    stream->has_copied = true;
}

/* From pageable memory, it returns once the bytes are staged, and they arrive later. */
CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount,
                           CUstream hStream) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    PROPAGATE(stream_resolve(&hStream));
    if (!ByteCount)
        return CUDA_SUCCESS;
    struct work work = {.run = run_copy,
                        .to = {dstDevice, ByteCount},
                        .from = {(uintptr_t)srcHost, ByteCount},
                        .copy = {.from = srcHost, .counter = &counters.uploaded_bytes}};
    bool pinned;
    PROPAGATE(check_host(work.from, &pinned));
    PROPAGATE(view(work.to, true, &work.copy.to));
    if (!pinned) {
        work.copy.from = work.data = memcpy(allocate(ByteCount), srcHost, ByteCount);
        work.from = (struct range){0};
    }
    queue_add(hStream, work);
    return CUDA_SUCCESS;
}

/* To pageable memory, it returns once the bytes are there. */
CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    PROPAGATE(stream_resolve(&hStream));
    if (!ByteCount)
        return CUDA_SUCCESS;
    struct work work = {.run = run_copy,
                        .to = {(uintptr_t)dstHost, ByteCount},
                        .from = {srcDevice, ByteCount},
                        .copy = {.to = dstHost, .counter = &counters.downloaded_bytes}};
    bool pinned;
    void *from;
    PROPAGATE(check_host(work.to, &pinned));
    PROPAGATE(view(work.from, false, &from));
    work.copy.from = from;
    const struct point copied = queue_add(hStream, work);
    if (!pinned)
        queue_reach(copied);
    return health();
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    PROPAGATE(stream_resolve(&hStream));
    if (!ByteCount)
        return CUDA_SUCCESS;
    struct work work = {
        .run = run_copy, .to = {dstDevice, ByteCount}, .from = {srcDevice, ByteCount}};
    REQUIRE(!ranges_overlap(work.to, work.from), CUDA_ERROR_INVALID_VALUE);
    void *from;
    PROPAGATE(view(work.to, true, &work.copy.to));
    PROPAGATE(view(work.from, false, &from));
    work.copy.from = from;
    queue_add(hStream, work);
    return CUDA_SUCCESS;
}

static void run_fill(const struct work *work, CUstream stream) {
    (void)stream;
    const uint32_t value = work->fill.value;
    for (uint64_t i = 0; i < work->to.size / sizeof value; i++)
        work->fill.to[i] = value;
}

CUresult cuMemsetD32Async(CUdeviceptr dstDevice, unsigned ui, size_t N, CUstream hStream) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    PROPAGATE(stream_resolve(&hStream));
    REQUIRE(dstDevice % sizeof ui == 0 && N <= SIZE_MAX / sizeof ui, CUDA_ERROR_INVALID_VALUE);
    if (!N)
        return CUDA_SUCCESS;
    const struct range range = {dstDevice, N * sizeof ui};
    void *to;
    PROPAGATE(view(range, true, &to));
    queue_add(hStream, (struct work){.run = run_fill, .to = range, .fill = {to, ui}});
    return CUDA_SUCCESS;
}

static void run_fill_bytes(const struct work *work, CUstream stream) {
    (void)stream;
    memset(work->fill.to, (int)work->fill.value, work->to.size);
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    PROPAGATE(stream_resolve(&hStream));
    if (!N)
        return CUDA_SUCCESS;
    const struct range range = {dstDevice, N};
    void *to;
    PROPAGATE(view(range, true, &to));
    queue_add(hStream, (struct work){.run = run_fill_bytes, .to = range, .fill = {to, uc}});
    return CUDA_SUCCESS;
}
