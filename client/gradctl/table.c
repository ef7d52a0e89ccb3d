#include "client/gradctl/table.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <wchar.h>

#include "common/text.h"
#include "common/util.h"

enum { CELL_SIZE = 1024, MAX_COLUMNS = 16 };

void table_row(json_t *table) { json_array_append_new(table, json_array()); }

void table_cell(json_t *table, const char *format, ...) {
    char raw[CELL_SIZE];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);
    char text[CELL_SIZE];
    text_printable(text, sizeof text, raw);
    json_array_append_new(json_array_get(table, json_array_size(table) - 1), json_string(text));
}

static int terminal_width(const char *text) {
    wchar_t wide[CELL_SIZE];
    const size_t length = mbstowcs(wide, text, COUNT_OF(wide));
    const int width = length == (size_t)-1 ? -1 : wcswidth(wide, length);
    return width >= 0 ? width : (int)strlen(text);
}

void table_print(const json_t *table, const char *alignment) {
    int widths[MAX_COLUMNS] = {0};
    size_t r;
    size_t c;
    const json_t *row;
    const json_t *cell;
    json_array_foreach(table, r, row) {
        json_array_foreach(row, c, cell) {
            const int width = terminal_width(json_string_value(cell));
            widths[c] = width > widths[c] ? width : widths[c];
        }
    }
    json_array_foreach(table, r, row) {
        json_array_foreach(row, c, cell) {
            const char *text = json_string_value(cell);
            const int padding = widths[c] - terminal_width(text);
            const bool right = alignment[c] == 'r';
            const bool last = c + 1 == json_array_size(row);
            printf("%*s%s%*s", right ? padding : 0, "", text, last ? 0 : (right ? 0 : padding) + 2,
                   "");
        }
        putchar('\n');
    }
}

json_t *table_with(const char *const *headings) {
    json_t *table = json_array();
    table_row(table);
    for (; *headings; headings++)
        table_cell(table, "%s", *headings);
    return table;
}
