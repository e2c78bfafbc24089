/* What a training run's output folder holds at one moment. */
#pragma once

#include "format/locate.h"

#define RUN_TRACKER "latest_checkpointed_iteration.txt"

/* A save that has changed nothing for this long is no longer presumed to be under way. */
enum { RUN_SETTLING_SECONDS = 10 };

enum run_state {
    RUN_UNFINISHED,
    RUN_UNPROVEN, /* its trainer leaves no sign of having finished, so only opening it can tell */
    RUN_WHOLE,
};

struct run_checkpoint {
    const struct folder_entry *entry;
    int64_t step; /* as its name gives it, or NO_STEP */
    enum run_state state;
    struct stat status;        /* zero if it has vanished, or is no checkpoint after all */
    uint64_t stamp;            /* changes when it is saved again */
    struct timespec marked_at; /* of the file that its trainer writes last, or zero */
    bool is_deepspeed;         /* a bare tag, or Lightning's folder around one */
};

struct run_survey {
    VECTOR(struct run_checkpoint) checkpoints; /* oldest first */
    const char *named;                         /* by the tracker or DeepSpeed's `latest`, or NULL */
    int64_t tracked_step;                      /* Megatron's and verl's last finished one, or NO_STEP */
    bool is_in_flux;                           /* the tracker was caught between truncation and writing */
};

/* Whether the folder's names show it to be a run. */
bool run_probe(const struct folder *folder);
/* Whether it holds a trainer's logs, as a run does before its first save. */
bool run_probe_logs(const struct folder *folder);

/* Costs a few system calls for each checkpoint, and opens none. */
bool run_survey(const struct folder *run, struct run_survey *survey, struct arena *arena,
                struct error *error);
/* Of those that are not unfinished, or NULL. */
const struct run_checkpoint *run_survey_latest(const struct run_survey *survey);
/* The one that a checkpoint's trainer_state.json, which may be NULL, names as the best; or NULL. */
const struct run_checkpoint *run_survey_best(const struct run_survey *survey, const struct cJSON *state);
/* A checkpoint's trainer_state.json. The caller owns it. */
struct cJSON *run_load_state(const struct run_checkpoint *checkpoint, struct error *error);

/* Whether an entry of a run's folder is one of its checkpoints, and of which step. */
bool run_checkpoint_step(const struct folder_entry *entry, uint64_t *step);
/* The names of a run's checkpoints that `latest` and `best` stand for. NULL, with an error, if there is none.
 */
const char *run_latest(const struct folder *run, struct file_set *files, struct arena *arena,
                       struct error *error);
const char *run_best(const struct folder *run, struct arena *arena, struct error *error);

/* run_marks.c. Fills in all that follows `step`. */
void run_inspect(struct run_checkpoint *checkpoint, int64_t tracked_step);
/* Whether its name alone makes an entry one of a run's checkpoints. */
bool run_names_checkpoint(const struct folder_entry *entry);
