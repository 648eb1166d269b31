/* Splits a JSON array of trace events into the numbers that vary and the few distinct events that remain without them.
 *
 *     {"name": "mm", "ts": 5.25, "args": {"correlation": 7, "Ev Idx": 3}}
 *
 * becomes the row (template, 5250, 7) and the template
 *
 *     {"name":"mm","ts":0,"args":{"correlation":0}}
 *
 * The scanner gives nothing a meaning. A reader says which keys matter, and the templates go through the same decoder
 * as any other events. A number in any but the plainest form stays in its template. Text that is not strictly valid
 * JSON in UTF-8, or is unusual, is declined as a whole.
 *
 * It needs no Python headers, allocates nothing and keeps no state, so any number of threads may run it.
 */

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define MAX_DEPTH 16   /* of a value; torch.profiler's shapes reach 3. scanner.py has the same figure */
#define KEY_SLOTS 1024 /* a power of two, and over ten times the number of keys */

typedef unsigned char byte;

enum Action { KEEP, TAKE_NUMBER, ENTER_ARGS };

/* A key that matters, and what to do with its value. Members with any other key are checked and dropped. */
typedef struct {
    const byte *text;
    int64_t length;
    int64_t in_args; /* whether it is a key of `args`, rather than of the event */
    int64_t action;
    int64_t column; /* for TAKE_NUMBER: where in the row it goes, times 10 to the power of `decimals` */
    int64_t decimals;
    int64_t limit; /* only a number below this is taken. Ten times it, and it when scaled, must fit 63 bits */
} Key;

/* The input, and the caller's memory for the output. */
typedef struct {
    const byte *text; /* followed by a zero byte, at which every loop stops */
    int64_t length;
    const Key *keys;
    int64_t key_count;
    int64_t *rows; /* `max_rows` of `columns`; the first column is the index of the event's template */
    int64_t max_rows;
    int64_t columns;
    byte *templates; /* `length` + 1 bytes: a template is never longer than its event */
    int32_t *starts; /* `max_rows` + 1 offsets in `templates` */
    int32_t *slots;  /* a hash table of templates: zeroed, and a power of two above `max_rows` */
    int64_t slot_count;
    int64_t templates_length; /* set by the scan */
} Scan;

/* The state of one scan. */
typedef struct {
    Scan *scan;
    const byte *end;                 /* of the text */
    const Key *key_slots[KEY_SLOTS]; /* a hash table */
    int64_t *row;                    /* of the current event */
    uint64_t filled_columns;         /* a bit for each column of that row */
    byte *out;                       /* where the next byte of its template goes */
    int32_t template_count;
} Scanner;

/* Checking JSON. Each function takes the start of a piece of text, and gives its end, or NULL to decline. */

static inline bool is_digit(byte c) { return c >= '0' && c <= '9'; }

static inline bool is_hex(byte c) { return is_digit(c) || ((c | 0x20) >= 'a' && (c | 0x20) <= 'f'); }

static inline const byte *skip_space(const byte *p) {
    while (*p <= ' ' && (*p == ' ' || *p == '\n' || *p == '\r' || *p == '\t')) p++;
    return p;
}

static inline const byte *skip_digits(const byte *p) {
    if (!is_digit(*p)) return NULL;
    while (is_digit(*p)) p++;
    return p;
}

static inline const byte *skip_number(const byte *p) {
    if (*p == '-') p++;
    p = *p == '0' ? p + 1 : skip_digits(p);
    if (p && *p == '.') p = skip_digits(p + 1);
    if (p && (*p | 0x20) == 'e') p = skip_digits(p + 1 + (p[1] == '+' || p[1] == '-'));
    return p;
}

/* Surrogates are declined, since they are valid only in pairs. */
static const byte *skip_escape(const byte *p) {
    if (p[1] != 'u') return p[1] && strchr("\"\\/bfnrt", p[1]) ? p + 2 : NULL;
    if (!(is_hex(p[2]) && is_hex(p[3]) && is_hex(p[4]) && is_hex(p[5]))) return NULL;
    return (p[2] | 0x20) == 'd' && p[3] >= '8' ? NULL : p + 6;
}

/* Check a character of two to four bytes. Overlong forms, surrogates and numbers beyond Unicode are not UTF-8. */
static const byte *skip_multibyte(const byte *p) {
    static const uint32_t lowest[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    if (*p < 0xC0 || *p >= 0xF8) return NULL;
    int length = *p < 0xE0 ? 2 : *p < 0xF0 ? 3 : 4;
    uint32_t code = *p & (0x7F >> length);
    for (int each = 1; each < length; each++) {
        if ((p[each] & 0xC0) != 0x80) return NULL;
        code = code << 6 | (p[each] & 0x3F);
    }
    return code < lowest[length] || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF) ? NULL : p + length;
}

/* Find the next quote, backslash, control character or byte beyond ASCII, eight at a time if the byte order allows. */
static inline const byte *skip_plain_ascii(const byte *p, const byte *end) {
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    const uint64_t each = 0x0101010101010101;
    for (uint64_t word; end - p >= 8; p += 8) {
        memcpy(&word, p, 8);
        /* Subtracting sets the top bit of a byte that was lower. A borrow can only mark bytes after the first. */
        uint64_t lower = ((word ^ each * '"') - each) | ((word ^ each * '\\') - each) | (word - each * ' ');
        uint64_t found = (lower | word) & each * 0x80;
        if (found) return p + __builtin_ctzll(found) / 8;
    }
#endif
    while (*p >= ' ' && *p < 0x80 && *p != '"' && *p != '\\') p++;
    return p;
}

/* Find the next quote, backslash, control character or byte that is not UTF-8. */
static inline const byte *skip_plain_text(const byte *p, const byte *end) {
    for (const byte *after;; p = after) {
        p = skip_plain_ascii(p, end);
        if (*p < 0x80 || !(after = skip_multibyte(p))) return p;
    }
}

static inline const byte *skip_string(const byte *p, const byte *end) {
    for (p++; p; p = skip_escape(p)) {
        p = skip_plain_text(p, end);
        if (*p != '\\') return *p == '"' ? p + 1 : NULL;
    }
    return NULL;
}

static inline const byte *skip_word(const byte *p, const char *word) {
    return strncmp((const char *)p, word, strlen(word)) == 0 ? p + strlen(word) : NULL;
}

static inline const byte *skip_colon(const byte *p) {
    p = skip_space(p);
    return *p == ':' ? skip_space(p + 1) : NULL;
}

static const byte *skip_container(const byte *p, const byte *end, int depth);

static inline const byte *skip_value(const byte *p, const byte *end, int depth) {
    switch (*p) {
    case '"': return skip_string(p, end);
    case '[':
    case '{': return depth < MAX_DEPTH ? skip_container(p, end, depth + 1) : NULL;
    case 't': return skip_word(p, "true");
    case 'f': return skip_word(p, "false");
    case 'n': return skip_word(p, "null");
    default: return skip_number(p);
    }
}

static inline const byte *skip_key(const byte *p, const byte *end) {
    const byte *after = *p == '"' ? skip_string(p, end) : NULL;
    return after ? skip_colon(after) : NULL;
}

static const byte *skip_container(const byte *p, const byte *end, int depth) {
    bool is_object = *p == '{';
    byte closer = is_object ? '}' : ']';
    p = skip_space(p + 1);
    if (*p == closer) return p + 1;
    for (;; p = skip_space(p + 1)) {
        if (is_object) p = skip_key(p, end);
        if (p) p = skip_value(p, end, depth);
        if (!p) return NULL;
        p = skip_space(p);
        if (*p != ',') return *p == closer ? p + 1 : NULL;
    }
}

/* Keys and numbers. */

/* Find a key's slot, or the free one in which it belongs. Length and the outer bytes tell nearly all keys apart. */
static inline const Key **key_slot(Scanner *s, const byte *text, int64_t length, bool in_args) {
    uint64_t hash = length ? length * 131 + text[0] * 17 + text[length - 1] : 0;
    for (;; hash++) {
        const Key **slot = &s->key_slots[hash % KEY_SLOTS], *key = *slot;
        if (!key || (key->length == length && key->in_args == in_args && memcmp(key->text, text, length) == 0))
            return slot;
    }
}

/* Read a number that has no sign, no exponent and few enough decimals, in whole arithmetic. NULL for any other value. */
static inline const byte *take_number(const byte *p, const Key *key, int64_t *number) {
    if (!is_digit(*p) || (*p == '0' && is_digit(p[1]))) return NULL;
    uint64_t value = 0;
    for (; is_digit(*p); p++) {
        value = value * 10 + (*p - '0');
        if (value >= (uint64_t)key->limit) return NULL;
    }
    bool has_fraction = *p == '.' && is_digit(p[1]);
    p += has_fraction;
    for (int place = 0; place < key->decimals; place++) value = value * 10 + (is_digit(*p) ? *p++ - '0' : 0);
    if (is_digit(*p) || (*p | 0x20) == 'e') return NULL;
    *number = (int64_t)value;
    return p;
}

/* Templates. */

static inline void write_text(Scanner *s, const byte *start, const byte *end) {
    memcpy(s->out, start, end - start);
    s->out += end - start;
}

static const byte *scan_object(Scanner *s, const byte *p, bool in_args);

/* Write a value to the template, or else its number to the row and a zero to the template. */
static inline const byte *scan_value(Scanner *s, const byte *p, const Key *key) {
    if (key->action == ENTER_ARGS && *p == '{') return scan_object(s, p, true);
    const byte *after = key->action == TAKE_NUMBER ? take_number(p, key, &s->row[key->column]) : NULL;
    if (after) {
        *s->out++ = '0';
        return after;
    }
    after = skip_value(p, s->end, 0);
    if (after) write_text(s, p, after);
    return after;
}

/* Note that a key's column has a value in this event, and say whether it is the first. `args` counts as column 0. */
static inline bool is_first_value(Scanner *s, const Key *key) {
    uint64_t bit = key->action == KEEP ? 0 : (uint64_t)1 << key->column;
    bool is_first = !(s->filled_columns & bit);
    s->filled_columns |= bit;
    return is_first;
}

/* Scan a key and its value. A key that has an escape is declined, and so is a second value for a column. */
static inline const byte *scan_member(Scanner *s, const byte *p, bool in_args) {
    if (*p != '"') return NULL;
    const byte *closing_quote = skip_plain_text(p + 1, s->end);
    const byte *value = *closing_quote == '"' ? skip_colon(closing_quote + 1) : NULL;
    if (!value) return NULL;
    const Key *key = *key_slot(s, p + 1, closing_quote - (p + 1), in_args);
    if (!key) return skip_value(value, s->end, 0);
    if (!is_first_value(s, key)) return NULL;
    if (s->out[-1] != '{') *s->out++ = ',';
    write_text(s, p, closing_quote + 1);
    *s->out++ = ':';
    return scan_value(s, value, key);
}

/* Scan an event or its `args`. */
static const byte *scan_object(Scanner *s, const byte *p, bool in_args) {
    *s->out++ = '{';
    p = skip_space(p + 1);
    for (bool has_more = *p != '}'; has_more;) {
        p = scan_member(s, p, in_args);
        if (!p) return NULL;
        p = skip_space(p);
        has_more = *p == ',';
        if (has_more) p = skip_space(p + 1);
    }
    if (*p != '}') return NULL;
    *s->out++ = '}';
    return p + 1;
}

/* Hash a template, eight bytes at a time. */
static inline uint64_t hash_of(const byte *text, int64_t length) {
    const uint64_t multiplier = 0x9E3779B97F4A7C15; /* 2^64 over the golden ratio */
    uint64_t hash = 0, word;
    for (; length >= 8; text += 8, length -= 8) {
        memcpy(&word, text, 8);
        hash = (hash << 7 | hash >> 57) ^ (word * multiplier); /* no multiplication waits for the one before */
    }
    for (word = 0; length > 0; length--) word = word << 8 | *text++;
    return ((hash ^ hash >> 32) + word) * multiplier >> 32;
}

/* Give the index of the template that was just written. It is kept, with a comma after it, only if it is new. */
static int32_t intern_template(Scanner *s) {
    Scan *scan = s->scan;
    byte *text = scan->templates + scan->starts[s->template_count];
    *s->out++ = ',';
    int64_t length = s->out - text;
    for (uint64_t hash = hash_of(text, length);; hash++) {
        int32_t *slot = &scan->slots[hash & (scan->slot_count - 1)];
        int32_t index = *slot - 1; /* a slot holds an index plus 1, or 0 while it is free */
        if (index < 0) {
            *slot = ++s->template_count;
            scan->starts[s->template_count] = (int32_t)(s->out - scan->templates);
            return s->template_count - 1;
        }
        int32_t start = scan->starts[index];
        if (scan->starts[index + 1] - start == length && memcmp(scan->templates + start, text, length) == 0) {
            s->out = text;
            return index;
        }
    }
}

/* Fill the rows, and write the templates as a JSON array in the order first seen. Gives the rows' count; 0 declines. */
int64_t scan_events(Scan *scan) {
    Scanner s = {.scan = scan, .end = scan->text + scan->length, .out = scan->templates};
    const byte *p = scan->text;
    if (*p != '[' || scan->length >= INT32_MAX || scan->key_count >= KEY_SLOTS || scan->columns > 64) return 0;
    for (const Key *key = scan->keys; key < scan->keys + scan->key_count; key++)
        *key_slot(&s, key->text, key->length, key->in_args) = key;

    *s.out++ = '[';
    scan->starts[0] = 1;
    int64_t count = 0;
    do {
        p = skip_space(p + 1);
        if (*p != '{' || count == scan->max_rows) return 0;
        s.row = scan->rows + count++ * scan->columns;
        memset(s.row, 0, scan->columns * sizeof *s.row);
        s.filled_columns = 0;
        p = scan_object(&s, p, false);
        if (!p) return 0;
        s.row[0] = intern_template(&s);
        p = skip_space(p);
    } while (*p == ',');
    if (*p != ']' || p + 1 != s.end) return 0;
    s.out[-1] = ']';
    scan->templates_length = s.out - scan->templates;
    return count;
}
