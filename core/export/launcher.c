#include "export/launcher.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum { MOST_TASKS = 1 << 20 };

/* Slurm numbers the shell of `salloc`, and its other steps that are no `srun`, from here. */
#define SLURM_FIRST_SPECIAL_STEP 0xFFFFFFF0

struct launcher {
    const char *rank, *count;
    const char *job[3];
    bool (*has_launched)(void); /* if the first two do not show it */
};

static bool is_torchrun(void)
{
    return getenv("TORCHELASTIC_RUN_ID") != NULL;
}

/* Such as DeepSpeed's launcher. It has multiplied the tasks, which a script that only copies Slurm's numbers
 * into torch's variables has not. */
static bool is_like_torchrun(void)
{
    const char *outer = getenv("SLURM_NTASKS"), *inner = getenv("WORLD_SIZE");
    return getenv("LOCAL_RANK") && outer && inner && strtoull(inner, NULL, 10) > strtoull(outer, NULL, 10);
}

/* A batch script is told that it is task 0 of all the job's, though it runs alone. */
static bool is_srun(void)
{
    const char *step = getenv("SLURM_STEP_ID");
    return step ? strtoull(step, NULL, 10) < SLURM_FIRST_SPECIAL_STEP : !getenv("SLURMD_NODENAME");
}

/* The innermost comes first, since a task inherits the variables of whatever started its launcher. */
static const struct launcher launchers[] = {
    { "RANK", "WORLD_SIZE", { "TORCHELASTIC_RUN_ID" }, is_torchrun },
    { "RANK", "WORLD_SIZE", { NULL }, is_like_torchrun },
    { "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", { "PMIX_NAMESPACE" }, NULL },
    { "PMI_RANK", "PMI_SIZE", { NULL }, NULL },
    { "SLURM_PROCID",
      "SLURM_STEP_NUM_TASKS",
      { "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT" },
      is_srun },
    { "SLURM_PROCID", "SLURM_NTASKS", { "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT" }, is_srun },
    { "RANK", "WORLD_SIZE", { NULL }, NULL },
};

static bool read_task(const struct launcher *launcher, struct task *task, struct error *error)
{
    const char *rank_text = getenv(launcher->rank), *count_text = getenv(launcher->count);
    uint64_t rank, count;
    if (!text_match(rank_text, "#", &rank) || !text_match(count_text, "#", &count) || rank >= count ||
        count > MOST_TASKS) {
        error_set(error, ERROR_USAGE, "--distributed: %s=%.40s and %s=%.40s name no task of a job",
                  launcher->rank, rank_text, launcher->count, count_text);
        return error_hint(error, "Leave both to the launcher, or number the tasks from 0.");
    }
    *task = (struct task){ (unsigned)rank, (unsigned)count, count };
    for (size_t i = 0; i < COUNT_OF(launcher->job) && launcher->job[i]; i++) {
        const char *part = getenv(launcher->job[i]);
        task->job = XXH3_64bits_withSeed(part, part ? strlen(part) : 0, task->job);
    }
    return true;
}

bool launcher_find_task(struct task *task, struct error *error)
{
    for (const struct launcher *each = launchers; each < launchers + COUNT_OF(launchers); each++)
        if (getenv(each->rank) && getenv(each->count) && (!each->has_launched || each->has_launched()))
            return read_task(each, task, error);
    error_set(error, ERROR_USAGE, "--distributed: this process is no task of srun, mpirun or torchrun");
    return error_hint(error,
                      "Start it with one of them, or set RANK and WORLD_SIZE, or leave --distributed out.");
}
