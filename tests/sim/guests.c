/* What the driver offers the stand-ins of other libraries. */
#include "tests/sim/parts.h"

static CUresult view_of(CUdeviceptr address, uint64_t size, bool write, void **out) {
    *out = device_view(context_current()->device, (struct range){address, size}, write);
    return *out
               ? CUDA_SUCCESS
               : fault(CUDA_ERROR_ILLEGAL_ADDRESS, "a library's kernel uses memory that its device "
                                                   "may not");
}

CUresult gradd_sim_queue(CUstream stream, struct guest_kernel kernel, CUdeviceptr to,
                         CUdeviceptr from, uint64_t size) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    PROPAGATE(stream_resolve(&stream));
    struct work work = {.to = {to, size}, .from = {from, size}, .guest.kernel = kernel};
    PROPAGATE(view_of(to, size, true, &work.guest.to));
    PROPAGATE(view_of(from, size, false, &work.guest.from));
    queue_add(stream, work);
    return CUDA_SUCCESS;
}

CUresult gradd_sim_view(CUdeviceptr address, uint64_t size, void **out) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    return view_of(address, size, false, out);
}

CUresult gradd_sim_current_device(CUuuid *out) {
    ENTER(NEEDS_CONTEXT | NEEDS_HEALTH);
    *out = device_uuid(context_current()->device);
    return CUDA_SUCCESS;
}

int gradd_sim_ordered_failure(const char *symbol) {
    ENTER(0);
    return (int)ordered_failure(symbol);
}
