#include "daemon/runner/exchange/staged.h"

gradd_code staged_fetch(struct device *device, const struct load *load, gradd_error *error) {
    struct ferry ferry = {device, .to_gpu = false};
    for (const struct load_part *part = load->parts; part < load->parts + load->count; part++) {
        FOR_EACH_SLICE_OF_TENSOR (slice, &device->memory->cuts, part->tensor) {
            if (slice->segment >= device->resident)
                break;
            if (part->ready)
                ferry_add(&ferry, slice, BUFFER_GRADIENT);
            if (part->accumulated)
                ferry_add(&ferry, slice, BUFFER_ACCUMULATOR);
        }
    }
    return ferry_finish(&ferry, error);
}

gradd_code staged_return(struct device *device, const struct load *load, gradd_error *error) {
    struct ferry ferry = {device, .to_gpu = true};
    for (const struct load_part *part = load->parts; part < load->parts + load->count; part++)
        FOR_EACH_SLICE_OF_TENSOR (slice, &device->memory->cuts, part->tensor) {
            if (slice->segment >= device->resident)
                break;
            const struct slice held = memory_held(device->memory, slice);
            ferry_add(&ferry, &held, BUFFER_REDUCED);
        }
    return ferry_finish(&ferry, error);
}

static gradd_code carry_weights(struct ferry *ferry, const struct load *load, uint32_t segments,
                                gradd_error *error) {
    const struct memory *memory = ferry->device->memory;
    for (const struct load_part *part = load->parts; part < load->parts + load->count; part++) {
        FOR_EACH_SLICE_OF_TENSOR (slice, &memory->cuts, part->tensor) {
            const struct slice held = memory_held(memory, slice);
            struct slice before = *slice;
            struct slice after = held;
            before.count = held.first - slice->first;
            after.first += held.count;
            after.count = slice->count - before.count - held.count;
            if (slice->segment < segments && ferry->to_gpu) {
                ferry_add(ferry, &before, BUFFER_WEIGHTS);
                ferry_add(ferry, &after, BUFFER_WEIGHTS);
            } else if (slice->segment < segments) {
                ferry_add(ferry, &held, BUFFER_WEIGHTS);
            }
        }
    }
    return ferry_finish(ferry, error);
}

static uint32_t pooled_segments(const struct device *device) {
    return device->gpu ? device->memory->cuts.count.segments : 0;
}

gradd_code staged_fetch_weights(struct device *device, const struct load *load, bool just_updated,
                                gradd_error *error) {
    return carry_weights(&(struct ferry){device, .to_gpu = false}, load,
                         just_updated ? device->resident : pooled_segments(device), error);
}

gradd_code staged_return_weights(struct device *device, const struct load *load,
                                 gradd_error *error) {
    return carry_weights(&(struct ferry){device, .to_gpu = true}, load, pooled_segments(device),
                         error);
}
