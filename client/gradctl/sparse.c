#include "client/gradctl/sparse.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/gradctl/fields.h"
#include "client/gradctl/table.h"

gradd_code run_sparse(gradd_client *client, char *const *operands, json_t **result,
                      gradd_error *error) {
    char *text;
    return parse(gradd_describe_sparse(client, *operands, NULL, &text, error), &text, result,
                 error);
}

static bool is_set(const json_t *object, const char *key) {
    return json_is_true(json_object_get(object, key));
}

static void show_overall(const json_t *overall) {
    json_auto_t *table = json_array();
    FACT(table, "updates", "%lld of %lld parameters, %.0f%% of them sparse",
         count_of(overall, "total_updates"), count_of(overall, "total_parameters"),
         100 * number_of(overall, "sparse_ratio"));
    FACT(table, "encoded", "%.3g of dense, which saves %s",
         number_of(overall, "average_compression_ratio"),
         bytes_of(overall, "total_memory_saved").text);
    FACT(table, "residual", "%.3g", number_of(overall, "residual_norm"));
    if (count_of(overall, "streamed_bytes"))
        FACT(table, "streamed", "%s for %s of gradients", bytes_of(overall, "streamed_bytes").text,
             bytes_of(overall, "streamed_dense_bytes").text);
    table_print(table, "ll");
}

static void add_parameter(json_t *table, const json_t *parameter) {
    const json_t *compression = json_object_get(parameter, "compression");
    const json_t *patterns = json_object_get(parameter, "patterns");
    const bool own = is_set(parameter, "overridden");
    table_row(table);
    table_cell(table, "%s", text_of(parameter, "name"));
    table_cell(table, "%.3g%s",
               own || !count_of(compression, "total_updates")
                   ? number_of(parameter, "threshold")
                   : number_of(compression, "last_threshold"),
               own ? " (own)" : "");
    table_cell(table, "%lld", count_of(compression, "total_updates"));
    table_cell(table, "%lld", count_of(compression, "sparse_updates"));
    table_cell(table, "%.3g", number_of(compression, "average_compression_ratio"));
    table_cell(table, "%s", bytes_of(compression, "memory_saved_bytes").text);
    table_cell(table, "%.3g", number_of(compression, "residual_norm"));
    if (!json_is_object(patterns)) {
        table_cell(table, "-");
        table_cell(table, "-");
        return;
    }
    table_cell(table, "%.1f%%", 100 * number_of(patterns, "average_sparsity"));
    table_cell(table, "%s%.2f", is_set(patterns, "sampled") ? "~" : "",
               number_of(patterns, "pattern_stability"));
}

void show_sparse(const json_t *report) {
    static const char *const headings[] = {"PARAMETER", "THRESHOLD", "UPDATES",  "SPARSE",
                                           "RATIO",     "SAVED",     "RESIDUAL", "SPARSITY",
                                           "STABILITY", NULL};
    show_overall(json_object_get(report, "overall"));
    json_auto_t *table = table_with(headings);
    size_t i;
    const json_t *parameter;
    json_array_foreach(json_object_get(report, "parameters"), i, parameter) {
        add_parameter(table, parameter);
    }
    putchar('\n');
    table_print(table, "lrrrrrrrr");
}

const char *check_threshold(const char *value) {
    char *end;
    const double number = strtod(value, &end);
    return strcmp(value, "default") == 0 || (*value && !*end && isfinite(number) && number >= 0)
               ? NULL
               : "is not a threshold: give a number from 0, or `default`";
}

gradd_code run_threshold(gradd_client *client, char *const *operands, json_t **result,
                         gradd_error *error) {
    const double value = strtod(operands[2], NULL);
    const bool own = strcmp(operands[2], "default") != 0;
    TRY(gradd_set_threshold(client, operands[0], operands[1], own ? &value : NULL, error));
    *result = json_pack("{ss ss so}", "job", operands[0], "parameter", operands[1], "threshold",
                        own ? json_real(value) : json_null());
    return *result ? GRADD_OK : FAIL_NO_MEMORY(error);
}

void show_threshold(const json_t *result) {
    json_auto_t *table = json_array();
    table_row(table);
    if (json_is_null(json_object_get(result, "threshold")))
        table_cell(table, "%s has the job's threshold from the next step on",
                   text_of(result, "parameter"));
    else
        table_cell(table, "%s has the threshold %g from the next step on",
                   text_of(result, "parameter"), number_of(result, "threshold"));
    table_print(table, "l");
}
