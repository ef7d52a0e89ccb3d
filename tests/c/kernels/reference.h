/* The update rules in float64, one element at a time. The sources are torch.optim's documentation
 * and, for Lion, Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023). Keep this
 * independent of kernels/rules/, defaults included: it is worth only as much as it is apart. */
#pragma once

#include "tests/c/kernels/bounded.h"
#include "tests/c/kernels/recipes.h"

struct reference_element {
    struct bounded weight;
    struct bounded exp_avg, exp_avg_sq, max_exp_avg_sq, momentum_buffer, sum;
};

struct reference {
    /* `step` counts from 1. */
    void (*apply)(const struct reference *, struct reference_element *, struct bounded gradient,
                  double step);
    double lr, weight_decay, beta1, beta2, eps, momentum, dampening, lr_decay, initial_sum;
    bool amsgrad, decoupled, nesterov, maximize;
};

/* `apply` is null if the rule has no reference. */
struct reference reference_for(const struct recipe *recipe);

struct reference_element reference_start(const struct reference *reference, double weight);

/* The state that torch.optim keeps under `name`, or null. */
const struct bounded *reference_state(const struct reference_element *element, const char *name);
