/* Polling that takes a bounded share of the time, however slow the storage is. */
#pragma once

#include <stdbool.h>
#include <time.h>

static inline double pace_seconds(struct timespec time)
{
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* Seconds on a clock that never goes back. */
static inline double pace_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return pace_seconds(now);
}

/* Seconds since a file's time. A file server's clock may be ahead of ours. */
static inline double pace_age(struct timespec modified)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return pace_seconds(now) - pace_seconds(modified);
}

/* Whether a file's time is within `seconds` of now. */
static inline bool pace_is_recent(struct timespec modified, double seconds)
{
    double age = pace_age(modified);
    return age < seconds && age > -seconds;
}

/* When to repeat a poll that began at `start` and has just ended. */
static inline double pace_next(double start)
{
    enum { REST_PER_WORK = 4 };
    double now = pace_now();
    return now + REST_PER_WORK * (now - start);
}
