#include "tests/c/kernels/reference.h"

#include <string.h>

static struct bounded blend(double beta, struct bounded old, struct bounded fresh) {
    return plus(scaled(beta, old), scaled(1 - beta, fresh));
}

/* What every rule does first. Returns the gradient to descend along. */
static struct bounded orient_and_decay(const struct reference *r, struct reference_element *e,
                                       struct bounded g) {
    if (r->maximize)
        g = negated(g);
    if (!r->decoupled)
        return plus(g, scaled(r->weight_decay, e->weight));
    e->weight = scaled(1 - r->lr * r->weight_decay, e->weight);
    return g;
}

static void adam(const struct reference *r, struct reference_element *e, struct bounded g,
                 double step) {
    g = orient_and_decay(r, e, g);
    e->exp_avg = blend(r->beta1, e->exp_avg, g);
    e->exp_avg_sq = blend(r->beta2, e->exp_avg_sq, times(g, g));
    e->max_exp_avg_sq = larger(e->max_exp_avg_sq, e->exp_avg_sq);
    const struct bounded mean = over(e->exp_avg, constant(1 - pow(r->beta1, step)));
    const struct bounded square =
        over(r->amsgrad ? e->max_exp_avg_sq : e->exp_avg_sq, constant(1 - pow(r->beta2, step)));
    e->weight = minus(e->weight, scaled(r->lr, over(mean, plus(root(square), constant(r->eps)))));
}

/* The form at the end of section 2 of Kingma and Ba (2015), which torch.optim.SparseAdam uses. */
static void sparse_adam(const struct reference *r, struct reference_element *e, struct bounded g,
                        double step) {
    g = orient_and_decay(r, e, g);
    e->exp_avg = blend(r->beta1, e->exp_avg, g);
    e->exp_avg_sq = blend(r->beta2, e->exp_avg_sq, times(g, g));
    const double lr = r->lr * sqrt(1 - pow(r->beta2, step)) / (1 - pow(r->beta1, step));
    e->weight =
        minus(e->weight, scaled(lr, over(e->exp_avg, plus(root(e->exp_avg_sq), constant(r->eps)))));
}

static void sgd(const struct reference *r, struct reference_element *e, struct bounded g,
                double step) {
    g = orient_and_decay(r, e, g);
    if (r->momentum != 0) {
        e->momentum_buffer =
            step == 1 ? g
                      : plus(scaled(r->momentum, e->momentum_buffer), scaled(1 - r->dampening, g));
        g = r->nesterov ? plus(g, scaled(r->momentum, e->momentum_buffer)) : e->momentum_buffer;
    }
    e->weight = minus(e->weight, scaled(r->lr, g));
}

static void adagrad(const struct reference *r, struct reference_element *e, struct bounded g,
                    double step) {
    g = orient_and_decay(r, e, g);
    e->sum = plus(e->sum, times(g, g));
    const double lr = r->lr / (1 + (step - 1) * r->lr_decay);
    e->weight = minus(e->weight, scaled(lr, over(g, plus(root(e->sum), constant(r->eps)))));
}

static void lion(const struct reference *r, struct reference_element *e, struct bounded g,
                 double step) {
    (void)step;
    g = orient_and_decay(r, e, g);
    e->weight = minus(e->weight, scaled(r->lr, sign_of(blend(r->beta1, e->exp_avg, g))));
    e->exp_avg = blend(r->beta2, e->exp_avg, g);
}

/* Only what comes before the orthogonalised update, which is no kernel's. */
static void muon(const struct reference *r, struct reference_element *e, struct bounded g,
                 double step) {
    (void)step;
    e->momentum_buffer = blend(r->momentum, e->momentum_buffer, orient_and_decay(r, e, g));
}

static struct reference defaults(const char *rule) {
    struct reference r = {.apply = adam, .lr = 1e-3, .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8};
    if (strcmp(rule, "adam") == 0)
        return r;
    if (strcmp(rule, "adamw") == 0) {
        r.weight_decay = 0.01;
        r.decoupled = true;
        return r;
    }
    if (strcmp(rule, "sparse_adam") == 0) {
        r.apply = sparse_adam;
        return r;
    }
    if (strcmp(rule, "sgd") == 0)
        return (struct reference){.apply = sgd, .lr = 1e-3};
    if (strcmp(rule, "adagrad") == 0)
        return (struct reference){.apply = adagrad, .lr = 0.01, .eps = 1e-10};
    if (strcmp(rule, "lion") == 0)
        return (struct reference){
            .apply = lion, .lr = 1e-4, .beta1 = 0.9, .beta2 = 0.99, .decoupled = true};
    if (strcmp(rule, "muon") == 0)
        return (struct reference){.apply = muon,
                                  .lr = 1e-3,
                                  .weight_decay = 0.1,
                                  .momentum = 0.95,
                                  .beta2 = 0.999,
                                  .eps = 1e-7,
                                  .decoupled = true};
    return (struct reference){0};
}

struct reference reference_for(const struct recipe *recipe) {
    struct reference r = defaults(recipe->rule);
    r.lr = recipe_value(recipe, "lr", r.lr);
    r.weight_decay = recipe_value(recipe, "weight_decay", r.weight_decay);
    r.beta1 = recipe_value(recipe, "beta1", r.beta1);
    r.beta2 = recipe_value(recipe, "beta2", r.beta2);
    r.eps = recipe_value(recipe, "eps", r.eps);
    r.momentum = recipe_value(recipe, "momentum", r.momentum);
    r.dampening = recipe_value(recipe, "dampening", 0);
    r.lr_decay = recipe_value(recipe, "lr_decay", 0);
    r.initial_sum = recipe_value(recipe, "initial_accumulator_value", 0);
    r.amsgrad = recipe_value(recipe, "amsgrad", 0) != 0;
    r.decoupled = recipe_value(recipe, "decoupled_weight_decay", r.decoupled) != 0;
    r.nesterov = recipe_value(recipe, "nesterov", 0) != 0;
    r.maximize = recipe_value(recipe, "maximize", 0) != 0;
    if (recipe_value(recipe, "adamw", 0) != 0) {
        r.apply = adam;
        r.beta1 = r.momentum;
    }
    return r;
}

struct reference_element reference_start(const struct reference *reference, double weight) {
    return (struct reference_element){.weight = exact(weight),
                                      .sum = constant(reference->initial_sum)};
}

const struct bounded *reference_state(const struct reference_element *element, const char *name) {
    if (strcmp(name, "exp_avg") == 0)
        return &element->exp_avg;
    if (strcmp(name, "exp_avg_sq") == 0)
        return &element->exp_avg_sq;
    if (strcmp(name, "max_exp_avg_sq") == 0)
        return &element->max_exp_avg_sq;
    if (strcmp(name, "momentum_buffer") == 0)
        return &element->momentum_buffer;
    return strcmp(name, "sum") == 0 ? &element->sum : NULL;
}
