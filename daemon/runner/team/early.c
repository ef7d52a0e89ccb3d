#include "daemon/runner/team/early.h"

#include <poll.h>
#include <string.h>

#include "common/channel.h"
#include "common/crash.h"
#include "daemon/runner/paging/pager.h"
#include "daemon/runner/team/asking.h"
#include "daemon/runner/team/meeting.h"
#include "daemon/runner/trainer.h"
#include "daemon/runner/transit.h"

/* A round starts with this part of a bucket. Those behind a slow link then grow by themselves. */
enum { OFFERS_PER_BUCKET = 4 };
/* In updates. The pause doubles each time that most of what had left is sent again. */
enum { LONGEST_PAUSE = 256 };

enum fate {
    FATE_NONE,
    FATE_ANNOUNCED,
    FATE_SENT,
    FATE_SENT_IN_STEP, /* with no print, so it is good for that attempt alone */
    FATE_KEPT,         /* by the last step; otherwise like FATE_NONE */
};

struct early_tensor {
    enum fate fate;
    float unscale;
};

static const struct memory *memory_of(const struct team *team) { return team->work->memory; }

static bool has_left(const struct early_tensor *tensor) {
    return tensor->fate == FATE_SENT || tensor->fate == FATE_SENT_IN_STEP;
}

static uint64_t gradient_bytes(const struct memory *memory, uint32_t tensor) {
    return buffer_size(&memory->control->tensors[tensor], BUFFER_GRADIENT);
}

/* Makes room for new tensors. Without the memory for that, nothing more leaves early. */
static bool catch_up(struct team *team) {
    struct early *own = &team->early;
    const uint32_t count = memory_of(team)->cuts.count.tensors;
    if (own->tensor_count >= count)
        return count && own->tensor_count == count;
    if (!resize(&own->tensors, count, sizeof *own->tensors) ||
        !resize(&own->parts, count, sizeof *own->parts) ||
        !resize(&own->prints, count, sizeof *own->prints) ||
        !resize(&own->offer, sizeof *own->offer + tensor_bits_size(count), 1))
        return false;
    memset(own->tensors + own->tensor_count, 0, (count - own->tensor_count) * sizeof *own->tensors);
    own->tensor_count = count;
    return true;
}

/* The pager is at rest between commands. */
static bool has_sums_on_disk(const struct memory *memory) {
    return (memory->control->progress.accumulated_steps ||
            team_keeps_residuals(&memory->config.team)) &&
           pager_has_pages(memory->pager);
}

static bool is_on_host(const struct memory *memory) {
    const struct job_control *control = memory->control;
    for (uint32_t i = 0; i < control->description.extent_count; i++)
        if (control->extents[i].home != HOME_HOST)
            return false;
    return true;
}

/* With nothing resident, the trainer could load other sums or residuals without a move to show it.
 */
static bool suits_gpu(const struct team *team) {
    const struct job_config *config = config_of(team);
    const struct device *device = team->device;
    const bool reads_state = config->accumulation_steps > 1 || team_keeps_residuals(&config->team);
    return config->team.gpu_strategy == GPU_OVERLAPPED &&
           (!device->gpu || (team->gpu_engine && (device->resident || !reads_state)));
}

static bool has_engine(const struct team *team) { return team->engine || team->gpu_engine; }

/* A round has no meeting, so it needs the engine and the routes at hand. A prepared step needs
 * "reduced" as it is. */
static bool is_wanted(struct team *team, const struct step_inputs *inputs) {
    const struct memory *memory = memory_of(team);
    const struct team_record *record = &memory->control->team;
    return memory->config.team.overlap && !team->early.pause && has_engine(team) && team->routed &&
           team->chosen && team->compression.chosen && !team_steps_alone(&memory->config.team) &&
           (is_on_host(memory) || suits_gpu(team)) && team->membership.count > 1 &&
           record->synced == memory->cuts.count.tensors && !record->prepared &&
           !record->spreading && decide_ends_window(inputs) && !decide_overflowed(inputs) &&
           !has_sums_on_disk(memory) && member_is_current(team->member, team->membership.epoch) &&
           catch_up(team);
}

static struct load_part part_in_step(const struct job_control *control, uint32_t tensor) {
    return (struct load_part){tensor, control->marks[tensor] & MARK_READY,
                              .accumulated = control->commit.counts[tensor].accumulated != 0};
}

static struct load_part part_in_backward(const struct memory *memory, uint32_t tensor) {
    const volatile double *count =
        memory_at(memory, &memory->control->tensors[tensor], BUFFER_ACCUMULATED, 0);
    return (struct load_part){tensor, !memory->control->team.guest.is_one,
                              .accumulated = memory->control->progress.accumulated_steps && count &&
                                             *count != 0};
}

static gradd_code have_round(void *context, const void *round, size_t size, gradd_error *error) {
    struct team *team = context;
    struct early *own = &team->early;
    const struct memory *memory = memory_of(team);
    const uint32_t members = team->membership.count;
    if (!has_engine(team) || size != round_size(members, own->tensor_count)) {
        member_leave(team->member, "was called to an exchange that makes no sense");
        return TEAM_REGROUPS;
    }
    const uint8_t *chosen = (const uint8_t *)round + members * sizeof(float);
    struct load load = {own->parts, 0, round, own->in_step ? NULL : own->prints,
                        .coding = &team->compression.coding};
    for (uint32_t i = 0; i < own->tensor_count; i++) {
        if (!(chosen[i / 8] >> i % 8 & 1))
            continue;
        own->parts[load.count] =
            own->in_step ? part_in_step(memory->control, i) : part_in_backward(memory, i);
        compression_of_gradient(team, &own->parts[load.count++]);
        own->prints[i] = 0;
    }
    own->rounds++;
    crash_point("early");
    asking_rest(team->member, team->device, false);
    const gradd_code code = team_reduce(team, &load, error);
    asking_rest(team->member, team->device, !own->in_step);
    TRY(code);
    for (const struct load_part *part = load.parts; part < load.parts + load.count; part++) {
        own->tensors[part->tensor] =
            (struct early_tensor){own->in_step ? FATE_SENT_IN_STEP : FATE_SENT,
                                  load.unscales[memory->control->team.rank]};
        memory->control->team.early_bytes += gradient_bytes(memory, part->tensor);
    }
    return GRADD_OK;
}

static void make_offer(struct team *team, const struct step_inputs *inputs, bool final) {
    struct early *own = &team->early;
    *own->offer = (struct offer){team->membership.epoch,
                                 inputs->before.completed_steps + 1,
                                 own->rounds,
                                 own->tensor_count,
                                 decide_unscale(inputs),
                                 final};
    own->in_step = final;
    member_offer(team->member, own->offer, have_round, team);
}

/* ---- During backward ---- */

static void offer_announced(struct team *team, const struct step_inputs *inputs) {
    const struct memory *memory = memory_of(team);
    struct early *own = &team->early;
    uint8_t *bits = memset(own->offer->tensors, 0, tensor_bits_size(own->tensor_count));
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < own->tensor_count; i++) {
        /* A guest has no gradient to wait for. */
        if (memory->control->team.guest.is_one ? !has_left(&own->tensors[i])
                                               : own->tensors[i].fate == FATE_ANNOUNCED) {
            bits[i / 8] |= 1U << i % 8;
            bytes += gradient_bytes(memory, i);
        }
    }
    if (bytes >= memory->config.team.bucket_mb * MIB / OFFERS_PER_BUCKET)
        make_offer(team, inputs, false);
}

/* Returns whether the trainer is still there. Only announcements for `step` count. */
static bool hear_trainer(struct team *team, uint64_t step) {
    const struct tensor_record *records = memory_of(team)->control->tensors;
    struct early *own = &team->early;
    struct announcement heard;
    int count;
    while ((count = trainer_read_door(&heard)) > 0) {
        for (int i = 0; i < count && step && heard.step == step; i++) {
            const uint32_t tensor = heard.tensors[i];
            if (tensor < own->tensor_count && !has_left(&own->tensors[tensor]) &&
                buffer_in(records[tensor].in_use, BUFFER_GRADIENT))
                own->tensors[tensor].fate = FATE_ANNOUNCED;
        }
    }
    return count == 0;
}

void early_await_command(struct team *team) {
    const struct memory *memory = memory_of(team);
    if (!job_is_replica(&memory->config))
        return;
    /* Not the control file's request, which gradd may be writing. If it restores the progress
     * meanwhile, that only spoils the guess. */
    const struct step_inputs inputs = {
        memory->config, memory->control->progress, {.gradient_scale = team->early.gradient_scale}};
    if (!is_wanted(team, &inputs)) {
        hear_trainer(team, 0);
        return;
    }
    struct pollfd events[] = {{RUNNER_CHANNEL_FD, POLLIN, 0},
                              {RUNNER_DOOR_FD, POLLIN, 0},
                              {member_bell(team->member), POLLIN, 0}};
    const uint64_t epoch = team->membership.epoch;
    gradd_error error; /* the next step finds the epoch over, and learns why */
    for (bool has_news = true;;) {
        if (poll(events, COUNT_OF(events), has_news ? 0 : -1) < 0)
            continue;
        if (events[0].revents)
            break;
        if (events[1].revents && !hear_trainer(team, inputs.before.completed_steps + 1))
            events[1].fd = -1;
        if (events[2].revents && member_attend(team->member, epoch, false, &error) != GRADD_OK)
            return;
        has_news = events[2].revents != 0; /* after a round, a command comes first */
        if (!has_news)
            offer_announced(team, &inputs);
    }
    member_attend(team->member, epoch, true, &error);
}

/* ---- In the step ---- */

struct check {
    const struct team *team;
    float unscale;
    uint8_t *marks;
    const uint64_t *gpu_prints; /* if the rounds went through the GPU */
};

static bool was_sent(const void *context, uint32_t tensor) {
    const struct team *team = context;
    return tensor < team->early.tensor_count && team->early.tensors[tensor].fate == FATE_SENT &&
           control_of(team)->marks[tensor] & MARK_READY;
}

static uint64_t print_now(const struct check *check, const struct load_part *part) {
    return check->gpu_prints ? check->gpu_prints[part->tensor] + check->team->device->moves
                             : gradient_print(memory_of(check->team), part);
}

static void check_tensors(void *context, uint64_t begin, uint64_t end) {
    const struct check *check = context;
    const struct memory *memory = memory_of(check->team);
    const struct early *own = &check->team->early;
    for (uint64_t i = begin; i < end; i++) {
        const struct early_tensor *tensor = &own->tensors[i];
        struct load_part part = part_in_step(memory->control, (uint32_t)i);
        compression_of_gradient(check->team, &part);
        if (has_left(tensor) &&
            (tensor->fate != FATE_SENT || tensor->unscale != check->unscale ||
             has_sums_on_disk(memory) || print_now(check, &part) != own->prints[i]))
            check->marks[i] |= MARK_STALE;
    }
}

void early_enter_step(struct team *team, const struct step_inputs *inputs, uint8_t *marks) {
    struct early *own = &team->early;
    own->gradient_scale = inputs->request.gradient_scale;
    catch_up(team);
    bool any_left = false;
    for (uint32_t i = 0; i < own->tensor_count; i++)
        any_left |= has_left(&own->tensors[i]);
    struct check check = {team, decide_unscale(inputs), marks, NULL};
    if (any_left && team->gpu_engine)
        check.gpu_prints = transit_print_gradients(team->device, was_sent, team);
    if (any_left)
        workers_run(team->workers, own->tensor_count, 1, check_tensors, &check);
    if (is_wanted(team, inputs))
        make_offer(team, inputs, true);
}

static void back_off(struct early *own, uint64_t kept, uint64_t resent) {
    if (resent > kept)
        own->pause = own->last_pause =
            min_u64(max_u64(UINT64_C(2) * own->last_pause, 1), LONGEST_PAUSE);
    else if (kept)
        own->last_pause /= 2;
    else if (own->pause)
        own->pause--;
}

void early_conclude(struct team *team, bool exchanges) {
    const struct memory *memory = memory_of(team);
    struct team_record *record = &memory->control->team;
    struct early *own = &team->early;
    uint64_t kept = 0;
    uint64_t resent = 0;
    for (uint32_t i = 0; i < own->tensor_count; i++) {
        const bool counts = exchanges && has_left(&own->tensors[i]);
        const bool keeps = counts && !(record->marks[i] & MARK_STALE);
        own->tensors[i].fate = keeps ? FATE_KEPT : FATE_NONE;
        if (counts)
            *(keeps ? &kept : &resent) += gradient_bytes(memory, i);
    }
    record->resent_bytes += resent;
    if (exchanges)
        back_off(own, kept, resent);
}

bool early_has_reduced(const struct early *early, uint32_t tensor) {
    return tensor < early->tensor_count && early->tensors[tensor].fate == FATE_KEPT;
}
