/* One error convention: a function that fails fills a `struct error` and returns false or NULL. */
#pragma once

#include <inttypes.h>
#include <stdbool.h>
#include <stddef.h>

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))
#define CLEANUP(function) __attribute__((cleanup(function)))
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

enum error_kind {
    ERROR_NONE,
    ERROR_SYSTEM,
    ERROR_CORRUPT,
    ERROR_UNSUPPORTED, /* the files do not determine the answer, or we cannot read them */
    ERROR_INCOMPLETE,  /* a later try may work */
    ERROR_USAGE,
};

struct error {
    enum error_kind kind;
    char message[1024]; /* the file and the cause */
    char hint[512];     /* the next step */
};

void error_record(struct error *error, enum error_kind kind, const char *format, ...) PRINTF_LIKE(3);
void error_record_errno(struct error *error, const char *format, ...) PRINTF_LIKE(2);
void error_record_prefix(struct error *error, const char *format, ...) PRINTF_LIKE(2);
void error_record_hint(struct error *error, const char *format, ...) PRINTF_LIKE(2);

void error_record_no_memory(struct error *error);

/* Callers pass over many a failure, since a file that is absent or malformed may not matter. But when it is
 * memory or a disk that fails, what they conclude is false. A watch keeps the first such fault that its
 * thread, or a parallel_run of that thread, records. Watches nest. */
struct fault_watch {
    struct error fault;
    struct fault_watch *outer;
};

void fault_watch_start(struct fault_watch *watch);
/* Returns `is_done` if there was no fault. Otherwise fails, with the fault in `error`. */
bool fault_watch_end(struct fault_watch *watch, bool is_done, struct error *error);
/* Shows this thread's watch a fault that is neither of errno nor of memory, or that another thread met. */
void fault_note(const struct error *fault);

static inline bool error_failure(void)
{
    return false;
}

/* These yield false (error_null: NULL), so that reporting a failure and returning it is one statement. */
#define error_set(...) (error_record(__VA_ARGS__), error_failure())
#define error_null(...) (error_record(__VA_ARGS__), NULL)
#define error_errno(...) (error_record_errno(__VA_ARGS__), error_failure())
#define error_no_memory(error) (error_record_no_memory(error), error_failure())
#define error_null_no_memory(error) (error_record_no_memory(error), NULL)
#define error_prefix(...) (error_record_prefix(__VA_ARGS__), error_failure())
#define error_hint(...) (error_record_hint(__VA_ARGS__), error_failure())
