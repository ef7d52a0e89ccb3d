/* The room in which a trainer puts its rows, and the lists that a step finds there. The main thread
 * only. */
#pragma once

#include "daemon/runner/work.h"

/* Zero it at first. */
struct room_for_rows {
    struct row_room bounds;
    char *base;
    struct row *sorted; /* and as many again, to sort them in */
};

/* Maps this room and takes its pages, and gives the last one back to the system. If it fails,
 * nothing has changed. */
gradd_code room_open(struct room_for_rows *room, struct row_room bounds, struct workers *workers,
                     gradd_error *error);

/* Sets the `rows` of each of the work's parts that has them. Each index is read once, so nothing
 * that a client writes later can lead a pass out of bounds. */
gradd_code room_read_lists(const struct room_for_rows *room, struct work *work, gradd_error *error);
