/* What Muon's update of a matrix needs besides its rule's body and the matrix products. */
#pragma once

#include "kernels/kernels.h"

/* The matrix is divided by its norm, or by `eps` if that is more. Then `steps` times, with G the
 * Gram matrix of X's shorter side, X becomes (a + b G + c G G) X. */
struct newton_schulz {
    float a, b, c;
    double eps;
    unsigned steps;
};

struct newton_schulz muon_iteration(const struct hypers *hypers);

/* Stores what is to be orthogonalised, once `update` has been applied. */
void muon_direction(enum isa isa, const struct update *update, float *out, size_t count);

/* The same as an update of the rule "muon", which suits a GPU. */
struct update muon_direction_update(struct update update, float *out);

/* The update of the rule "sgd" that moves the weights of `update`, which are of a matrix of this
 * shape, against the orthogonalised `direction`. */
struct update muon_descent(const struct update *update, const struct hypers *hypers,
                           const uint64_t shape[2], const float *direction);
