/* What a team needs of a job in a GPU's pool: its arrays on the host for a while, and fingerprints
 * of them. The main thread only. Like gpu.h, most of it reports a failure through gpu_check(). */
#pragma once

#include "daemon/runner/device.h"

/* `device->transit` holds this many segments of fp32, and `device->snapshot` one. `device->notes`
 * has a fingerprint and samples of each tensor, and this many pieces of each slice. */
enum { TRANSIT_SLOTS = 2, TRANSIT_PIECES = 3 };

/* Makes that room, if the job has a GPU. */
gradd_code transit_reserve(struct device *device, gradd_error *error);

/* Where that slice's pieces start, in the pinned half. */
struct cuda_piece *transit_pieces(const struct device *device, const struct slice *slice);

/* Copies between the GPU and the host's regions, through pinned memory. Zero it, and set the
 * members above the gap. */
struct ferry {
    struct device *device;
    bool to_gpu;

    uint64_t used;
    unsigned count;
    struct {
        char *host;
        uint64_t size;
    } aboard[64];
};

/* Weights and gradients of any pooled slice; other arrays of a resident one. It may be empty. */
void ferry_add(struct ferry *ferry, const struct slice *slice, enum buffer buffer);
/* Waits for all that was added. */
gradd_code ferry_finish(struct ferry *ferry, gradd_error *error);

/* The pool's weights of tensors `first` and later, to or from the host. The last function frees the
 * host's copies that the steps do not use. */
gradd_code transit_fetch_weights(struct device *device, uint32_t first, gradd_error *error);
gradd_code transit_return_weights(struct device *device, uint32_t first, gradd_error *error);
void transit_drop_copies(struct device *device, uint32_t first);

/* The same for what makes up these tensors' whole values: the weights, and their masters. */
gradd_code transit_fetch_masters(struct device *device, struct range tensors, gradd_error *error);
gradd_code transit_return_masters(struct device *device, struct range tensors, gradd_error *error);

/* A cache line of a tensor's weights, another at each update. */
enum { SAMPLE_BYTES = 64 };
struct span weights_sample(const struct job_control *control, uint32_t tensor);

/* Sets the memory's `samples`, and its `gradient_samples` if the device `seeks_zeros`. */
gradd_code transit_sample_weights(struct device *device, gradd_error *error);

/* Between these two, kernels add to the fingerprints. The second gives them, by tensor. */
void transit_begin_prints(struct device *device);
const uint64_t *transit_end_prints(struct device *device);

/* Both, for the gradients in the pool of the tensors that are `wanted`. Any other's is 0. */
const uint64_t *transit_print_gradients(struct device *device,
                                        bool (*wanted)(const void *context, uint32_t tensor),
                                        const void *context);
