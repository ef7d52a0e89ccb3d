/* Every update rule. To add one, write rules/NAME.h and give it a row here.
 *
 * A row is X(name, body). The header defines `name_rule`, a struct rule, and
 *
 *     vf body_apply(const struct coefficients *, vf weight, vf gradient, vf *slots)
 *
 * which returns the new master weight and changes `slots` in place. CUDA compiles the body as C++,
 * from which the rest of the header is hidden. */
#pragma once

#include "kernels/rules/adagrad.h"
#include "kernels/rules/adam.h"
#include "kernels/rules/lion.h"
#include "kernels/rules/muon.h"
#include "kernels/rules/sgd.h"
#include "kernels/rules/sparse_adam.h"

#define FOR_EACH_RULE(X)                                                                           \
    X(adamw, adam)                                                                                 \
    X(adam, adam)                                                                                  \
    X(sgd, sgd)                                                                                    \
    X(adagrad, adagrad)                                                                            \
    X(lion, lion)                                                                                  \
    X(sparse_adam, sparse_adam)                                                                    \
    X(muon, muon)
