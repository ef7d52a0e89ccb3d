#include "client/lib/plan/search.h"

#include <math.h>

#include "common/setting.h"

/* What a choice must gain to be taken. */
#define LOSSY_PRICE 0.05
#define LOCAL_STEP_PRICE 0.02
#define SETTING_PRICE 0.01
/* Unless it was asked for, a split is a last resort, because the script must be written for it. */
#define SPLIT_FACTOR 1e6
#define RIVAL_FACTOR 3

static double price_of(const struct request *request, const struct candidate *candidate) {
    const double *of = candidate->of;
    const int lossy = (dtype_of(candidate) != request->model.dtype) +
                      (of[DIM_COMPRESSION_RATIO] < 1) + (of[DIM_STATE] != STATE_FP32) +
                      (of[DIM_STATE] == STATE_INT8) + is_lossy_method(candidate) +
                      steps_alone(candidate) + 2 * (of[DIM_ROUTE] == ROUTE_GOSSIP);
    const int settings = (of[DIM_SHARDING] != 0) + (of[DIM_ROUTE] >= ROUTE_TREE) +
                         (of[DIM_PLACE] != PLACE_NEAR) + (of[DIM_PLACE] > PLACE_OFFLOADED);
    return 1 + LOSSY_PRICE * lossy + LOCAL_STEP_PRICE * (of[DIM_LOCAL_STEPS] - 1) +
           SETTING_PRICE * settings;
}

static void predict_job(const struct request *request, struct candidate *candidate) {
    predict_footprint(request, candidate);
    predict_exchange(request, candidate);
    candidate->seconds = candidate->passes.seconds + candidate->footprint.update_seconds +
                         candidate->footprint.disk_seconds + candidate->exchange.seconds +
                         candidate->exchange.meeting_seconds;
    const bool unasked = layout_is_split(candidate->layout) && !request->strategies;
    candidate->score = candidate->seconds / samples_of(candidate) * price_of(request, candidate) *
                       (unasked ? SPLIT_FACTOR : 1);
}

void predict(const struct request *request, struct candidate *candidate) {
    predict_passes(request, candidate);
    predict_job(request, candidate);
}

struct walk {
    const struct request *request;
    struct outcome *outcome;
    struct options options[DIMENSIONS];
    struct candidate candidate;
    struct job_config config;
    bool seeks_rivals;
    gradd_error refusal; /* of the first candidate that the settings rule out */
};

static bool beats(const struct candidate *candidate, const struct candidate *other) {
    return !other->layout || candidate->score < other->score;
}

/* Those that the config's own rules let through, but that mean nothing or were not allowed. */
static bool is_pointless(const struct request *request, const struct candidate *candidate) {
    const bool gossips = candidate->of[DIM_ROUTE] == ROUTE_GOSSIP;
    const bool early = !steps_alone(candidate) &&
                       (candidate->passes.steps == 1 || candidate->footprint.disk_seconds == 0);
    return (candidate->of[DIM_OVERLAP] && !early && !IS_GIVEN(request, team.overlap)) ||
           (candidate->of[DIM_LOCAL_STEPS] > 1 && !gossips &&
            !(request->allow & LOSSY_LOCAL_STEPS) && !IS_GIVEN(request, team.local_steps)) ||
           (IS_GIVEN(request, accumulation_steps) &&
            candidate->passes.steps != request->config.accumulation_steps);
}

static bool is_valid(struct walk *walk) {
    if (is_pointless(walk->request, &walk->candidate))
        return false;
    candidate_configure(walk->request, &walk->candidate, &walk->config);
    return job_settings.check(&walk->config, walk->refusal.code ? NULL : &walk->refusal) ==
           GRADD_OK;
}

static void consider(struct walk *walk) {
    struct outcome *outcome = walk->outcome;
    struct candidate *candidate = &walk->candidate;
    predict_job(walk->request, candidate);
    const double lacking = candidate->footprint.lacking;
    if (lacking > 0) {
        if ((!outcome->leanest.layout || lacking < outcome->leanest.footprint.lacking) &&
            is_valid(walk))
            outcome->leanest = *candidate;
    } else if (!walk->seeks_rivals) {
        if (beats(candidate, &outcome->best) && is_valid(walk))
            outcome->best = *candidate;
    } else {
        for (enum dimension i = 0; i < DIMENSIONS; i++)
            if (candidate->of[i] != outcome->best.of[i] && beats(candidate, &outcome->rivals[i]) &&
                is_valid(walk))
                outcome->rivals[i] = *candidate;
    }
}

/* Whether its passes alone take longer than a winner, or a runner-up worth naming, may. */
static bool is_hopeless(const struct walk *walk) {
    const struct candidate *best = &walk->outcome->best;
    return best->layout && walk->candidate.passes.seconds / samples_of(&walk->candidate) >
                               best->seconds / samples_of(best) * price_of(walk->request, best) *
                                   (walk->seeks_rivals ? RIVAL_FACTOR : 1);
}

static void descend(struct walk *walk, enum dimension dimension) {
    if (dimension == DIMENSIONS) {
        consider(walk);
        return;
    }
    if (dimension == DIM_STATE) {
        predict_passes(walk->request, &walk->candidate);
        if (is_hopeless(walk))
            return;
    }
    for (uint32_t i = 0; i < walk->options[dimension].count; i++) {
        walk->candidate.of[dimension] = walk->options[dimension].all[i];
        descend(walk, dimension + 1);
    }
}

static void walk_all(struct walk *walk) {
    const struct layouts *layouts = &walk->outcome->layouts;
    for (uint32_t i = 0; i < layouts->count; i++) {
        walk->candidate = (struct candidate){.of[DIM_LAYOUT] = i, .layout = &layouts->all[i]};
        for (enum dimension dimension = DIM_LAYOUT + 1; dimension < DIMENSIONS; dimension++)
            walk->options[dimension] = options_list(walk->request, &layouts->all[i], dimension);
        descend(walk, DIM_LAYOUT + 1);
    }
}

gradd_code search(const struct request *request, struct outcome *out, gradd_error *error) {
    memset(out, 0, sizeof *out);
    TRY(layouts_list(request, &out->layouts, error));
    struct walk walk = {.request = request, .outcome = out, .config = request->config};
    walk_all(&walk);
    walk.seeks_rivals = true;
    if (out->best.layout)
        walk_all(&walk);
    if (out->best.layout || out->leanest.layout)
        return GRADD_OK;
    if (walk.refusal.code)
        return FAIL(error, walk.refusal.code, "no plan goes with the config: %.900s",
                    walk.refusal.message);
    return FAIL(error, GRADD_INVALID_ARGUMENT,
                "no micro-batch of at least %u goes with the config's accumulation_steps; make "
                "each replica's batch a multiple of those",
                (unsigned)request->model.least_batch);
}
