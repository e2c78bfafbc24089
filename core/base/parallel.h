/* Runs independent jobs on short-lived threads, so that none exists across a fork. */
#pragma once

#include "base/error.h"

/* For jobs that wait on storage rather than compute: on NFS, serial opens are ruinous. */
enum { IO_THREADS = 16 };

typedef bool parallel_job(void *context, size_t index, struct error *error);

/* Runs jobs 0 to count - 1. After a failure no more are started, and the lowest one's error is kept. */
bool parallel_run(size_t count, unsigned threads, parallel_job *job, void *context, struct error *error);

/* The processors that this process may use. */
unsigned parallel_processors(void);
