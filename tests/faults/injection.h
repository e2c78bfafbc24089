/* Counts the process's allocations and reads, those of the C library and the others too, and fails one. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MOST_CALLS = 1 << 22, NO_CALL = MOST_CALLS };

/* Fails the call with that number. With NO_CALL, fills injection_sites instead. */
void injection_start(size_t failing_call);
/* Returns the number of calls since the start. */
size_t injection_stop(void);

/* For each call, a hash of the functions that led to it. */
extern uint64_t injection_sites[MOST_CALLS];
/* Whether the call that fails prints its stack. */
extern bool injection_shows_stack;
