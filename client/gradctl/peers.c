#include "client/gradctl/peers.h"

#include <stdio.h>

#include "client/gradctl/fields.h"
#include "client/gradctl/table.h"

gradd_code run_peers(gradd_client *client, char *const *operands, json_t **result,
                     gradd_error *error) {
    (void)operands;
    char *text;
    return parse(gradd_list_peers(client, &text, error), &text, result, error);
}

static void show_daemons(const json_t *peers) {
    static const char *const headings[] = {"PEER", "STATE",    "VERSION",  "ROUND TRIP",
                                           "LENT", "BORROWED", "ITS POOL", NULL};
    json_auto_t *table = table_with(headings);
    json_auto_t *reasons = json_array();
    size_t i;
    const json_t *peer;
    json_array_foreach(peers, i, peer) {
        const double round_trip = number_of(peer, "round_trip_seconds");
        const bool heard = *text_of(peer, "version");
        table_row(table);
        table_cell(table, "%s", text_of(peer, "address"));
        table_cell(table, "%s", text_of(peer, "state"));
        table_cell(table, "%s", heard ? text_of(peer, "version") : "-");
        table_cell(table, "%s", round_trip > 0 ? text_seconds(round_trip).text : "-");
        table_cell(table, "%s", bytes_of(peer, "lent_bytes").text);
        table_cell(table, "%s", bytes_of(peer, "borrowed_bytes").text);
        table_cell(table, "%s", heard ? bytes_of(peer, "pool_bytes").text : "-");
        if (*text_of(peer, "reason")) {
            table_row(reasons);
            table_cell(reasons, "%s: %s", text_of(peer, "address"), text_of(peer, "reason"));
        }
    }
    table_print(table, "lllrrrr");
    table_print(reasons, "l");
}

static void show_ranks(const json_t *jobs) {
    static const char *const headings[] = {"JOB",  "USER",        "RANK", "WORLD SIZE",
                                           "SENT", "COORDINATOR", NULL};
    json_auto_t *table = table_with(headings);
    size_t i;
    const json_t *job;
    json_array_foreach(jobs, i, job) {
        table_row(table);
        table_cell(table, "%s", text_of(job, "name"));
        table_cell(table, "%s", text_of(job, "user"));
        table_cell(table, "%lld", count_of(job, "rank"));
        table_cell(table, "%lld", count_of(job, "world_size"));
        table_cell(table, "%s", bytes_of(job, "bytes_sent").text);
        table_cell(table, "%s%s", text_of(job, "coordinator"),
                   json_is_true(json_object_get(job, "coordinates")) ? " (this job)" : "");
    }
    table_print(table, "llrrrl");
}

void show_peers(const json_t *report) {
    const json_t *peers = json_object_get(report, "peers");
    const json_t *jobs = json_object_get(report, "jobs");
    if (*text_of(report, "listen"))
        printf("listening on %s; %s of %s lent\n\n", text_of(report, "listen"),
               bytes_of(report, "lent_bytes").text, bytes_of(report, "pool_bytes").text);
    if (json_array_size(peers))
        show_daemons(peers);
    else
        puts("no peers");
    putchar('\n');
    if (json_array_size(jobs))
        show_ranks(jobs);
    else
        puts("no job spans ranks");
}
