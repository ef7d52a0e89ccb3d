/* Update rules, described as data: their hyperparameters and the state that they keep.
 * Everything here is constant, and may be used from any thread. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { RULE_MAX_HYPERS = 12, RULE_MAX_SLOTS = 3, RULE_MAX_COEFFICIENTS = 12 };

enum hyper_range {
    HYPER_NON_NEGATIVE, /* [0, the largest float] */
    HYPER_BELOW_ONE,    /* [0, 1) */
    HYPER_UP_TO_ONE,    /* [0, 1] */
    HYPER_FLAG,         /* 0 or 1 */
    HYPER_FINITE,       /* any float that is */
};

struct hyper_spec {
    const char *name;
    enum hyper_range range;
    double fallback;
};

/* One group's values, in the order of the rule's `hypers`. */
struct hypers {
    double value[RULE_MAX_HYPERS];
};

/* What a rule's body reads, worked out in double once per tensor and step. */
struct coefficients {
    float value[RULE_MAX_COEFFICIENTS];
    unsigned slots;   /* bit i: the step reads and writes slot i */
    unsigned squares; /* as in struct rule */
    unsigned flags;   /* the rule's own */
    bool maximize;    /* the gradient is negated before the body sees it */
};

/* The gradient of an element that no row of a sparse gradient covers. Adding it changes no number,
 * and scaling keeps it, so it passes through accumulation and clipping, and a rule can tell it from
 * a gradient that is there and is zero: a sum that starts at +0 is never -0. A negative value that
 * scaling rounds to zero looks absent too, and its element then waits for a later step. */
#define ABSENT_GRADIENT (-0.0F)

/* The forms of gradient that a rule is defined for. */
enum rule_takes { TAKES_DENSE, TAKES_EITHER, TAKES_ROWS };

struct rule {
    const char *name;
    struct hyper_spec hypers[RULE_MAX_HYPERS + 1]; /* ends at a null name */
    const char *slots[RULE_MAX_SLOTS];             /* its state, under torch.optim's names */
    const char *scales[RULE_MAX_SLOTS];            /* the names of their scales, as int8 */
    unsigned squares;      /* bit i: slot i is never negative, and its root divides the update */
    unsigned matrix_slots; /* a tensor that has one of these is orthogonalised whole (muon.h) */
    /* The slots that these values need, as a bit mask. */
    unsigned (*slots_needed)(const double *hyper);
    /* `step` is the tensor's own count, 1 at its first update. */
    void (*prepare)(const double *hyper, uint64_t step, struct coefficients *out);
    /* Optional: a sentence if the values contradict each other, else null. */
    const char *(*conflict)(const double *hyper);
    /* Optional: what a new tensor's slots are filled with, where that is not zero. */
    float (*initial_state)(const double *hyper);
    enum rule_takes takes;
    /* Optional: whether these values decay the weights, which rows alone cannot. */
    bool (*decays)(const double *hyper);
    /* Optional: whether an element with ABSENT_GRADIENT still moves. If not, the body keeps it. */
    bool (*coasts)(const double *hyper);
};

/* The rule of that name, or null. */
const struct rule *rule_find(const char *name);

/* Rules by position, for listing them; null past the last. */
const struct rule *rule_at(size_t index);
size_t rule_index(const struct rule *rule);

/* The coefficients of one tensor's update. */
struct coefficients rule_prepare(const struct rule *rule, const struct hypers *hypers,
                                 uint64_t step);
