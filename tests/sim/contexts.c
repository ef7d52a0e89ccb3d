/* Primary contexts, each thread's stack of them, and the objects that belong to them. */
#include "tests/sim/parts.h"

enum { MAX_DEPTH = 64 };

static struct CUctx_st primary[DEVICES];
static struct object *objects;

static _Thread_local CUcontext stack[MAX_DEPTH];
static _Thread_local unsigned depth;

CUcontext context_current(void) {
    return depth && stack[depth - 1]->references ? stack[depth - 1] : NULL;
}

void *object_create(enum kind kind, CUcontext context, size_t size) {
    struct object *object = allocate(size);
    *object = (struct object){kind, context, objects};
    objects = object;
    return object;
}

bool object_is(const void *handle, enum kind kind) {
    return handle && ((const struct object *)handle)->kind == kind;
}

bool object_is_here(const void *handle, enum kind kind) {
    return object_is(handle, kind) && ((const struct object *)handle)->context == context_current();
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev) {
    ENTER(NEEDS_HEALTH);
    const int index = device_index(dev);
    REQUIRE(pctx, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(index >= 0, CUDA_ERROR_INVALID_DEVICE);
    CUcontext context = &primary[index];
    if (context->references++ == 0) {
        context->device = index;
        context->null_stream = object_create(KIND_STREAM, context, sizeof(struct CUstream_st));
    }
    *pctx = context;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev) {
    ENTER(NEEDS_INIT);
    const int index = device_index(dev);
    REQUIRE(index >= 0, CUDA_ERROR_INVALID_DEVICE);
    CUcontext context = &primary[index];
    REQUIRE(context->references, CUDA_ERROR_INVALID_CONTEXT);
    if (--context->references)
        return CUDA_SUCCESS;
    queue_drain(context);
    pins_drop(context);
    for (struct object *object = objects; object; object = object->next)
        if (object->context == context)
            object->kind = KIND_DESTROYED;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
    ENTER(NEEDS_INIT);
    REQUIRE(ctx, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(ctx >= primary && ctx < primary + DEVICES && ctx->references,
            CUDA_ERROR_INVALID_CONTEXT);
    if (depth == MAX_DEPTH)
        die("a thread keeps pushing contexts without popping them");
    stack[depth++] = ctx;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *pctx) {
    ENTER(NEEDS_INIT);
    REQUIRE(depth, CUDA_ERROR_INVALID_CONTEXT);
    depth--;
    if (pctx)
        *pctx = stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    queue_drain(context_current());
    return health();
}
