#include "daemon/memory/placement.h"

#include <math.h>

#include "common/util.h"

static uint32_t most_within(const struct placement_inputs *inputs, int64_t bytes) {
    uint32_t count = 0;
    while (count < inputs->count && (int64_t)inputs->before[count + 1].device <= bytes)
        count++;
    return count;
}

static uint32_t fewest_needed(const struct placement_inputs *inputs) {
    const uint64_t all = inputs->before[inputs->count].host;
    uint32_t count = inputs->may_offload ? 0 : inputs->count;
    while (count < inputs->count && (int64_t)(all - inputs->before[count].host) > inputs->host_room)
        count++;
    return count;
}

struct placement_goal placement_choose(const struct placement_inputs *inputs) {
    const uint32_t kept = min_u64(inputs->resident, most_within(inputs, inputs->comfortable_room));
    const uint32_t grown = most_within(inputs, inputs->comfortable_room - inputs->margin);
    const uint32_t needed = fewest_needed(inputs);
    return (struct placement_goal){
        .resident = max_u64(needed, min_u64(inputs->wanted, max_u64(kept, grown))),
        .needed = needed,
        .fits = needed <= most_within(inputs, inputs->device_room),
    };
}

uint32_t placement_for_share(const struct costs *before, uint32_t count, double share) {
    const double wanted = share * (double)before[count].elements;
    uint32_t best = 0;
    while (best < count && fabs((double)before[best + 1].elements - wanted) <=
                               fabs((double)before[best].elements - wanted))
        best++;
    return best;
}
