/* A sharded checkpoint as a Hugging Face model folder. The command line and the FUSE adapter use only
 * this interface. Every function but ckptfs_close may be called from many threads at once. */
#ifndef CKPTFS_H
#define CKPTFS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>
#include <sys/types.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Also the command's exit statuses. */
enum ckptfs_status {
    CKPTFS_OK = 0,
    CKPTFS_FAILED = 1,
    CKPTFS_USAGE = 2,
    CKPTFS_INCOMPLETE = 3, /* a later try may work */
};

/* A function that fails returns false or NULL and fills this. The texts are safe to show on a terminal. */
struct ckptfs_error {
    enum ckptfs_status status;
    char message[1024]; /* the file and the cause */
    char hint[512];     /* the next step, on one or more lines; may be empty */
};

enum ckptfs_dtype {
    CKPTFS_DTYPE_AUTO,
    CKPTFS_DTYPE_MASTER,
    CKPTFS_DTYPE_FP32,
    CKPTFS_DTYPE_BF16,
    CKPTFS_DTYPE_FP16
};
enum ckptfs_names { CKPTFS_NAMES_HUB, CKPTFS_NAMES_TRAINED };
/* Which folder is at the top: the model's, or one of those in .ckptfs/. */
enum ckptfs_view {
    CKPTFS_VIEW_MODEL,
    CKPTFS_VIEW_MASTER,
    CKPTFS_VIEW_OPTIMIZER,
    CKPTFS_VIEW_RESUME_PLAIN,
    CKPTFS_VIEW_RESUME_FSDP,
    CKPTFS_VIEW_RESUME_DEEPSPEED,
    CKPTFS_VIEW_ADAPTER
};

enum ckptfs_device { CKPTFS_DEVICE_AUTO, CKPTFS_DEVICE_CPU, CKPTFS_DEVICE_CUDA };

#define CKPTFS_NEVER_SPLIT UINT64_MAX

/* Zero is the default of each. ckptfs(1) describes them. The texts must outlive the checkpoint. */
struct ckptfs_options {
    enum ckptfs_dtype dtype;
    enum ckptfs_names names;
    enum ckptfs_view view;
    const char *base, *config, *tokenizer, *tag, *key, *strip_prefix, *adapter_config, *average;
    double lora_alpha, wait_seconds;
    const char *const *also;
    size_t also_count;
    uint64_t max_shard_bytes;
    unsigned threads;
    enum ckptfs_device device;
    unsigned cuda_index; /* with CKPTFS_DEVICE_CUDA: among the GPUs that CUDA_VISIBLE_DEVICES shows */
    uint64_t gpu_memory_bytes;
    void (*on_progress)(void *context, uint64_t done_bytes, uint64_t total_bytes); /* from any thread */
    void *progress_context;
    bool hides_param_groups;
    bool lists_checkpoints; /* of a run, in ckptfs_describe, which then opens each */
    bool keeps_evidence;    /* of the replicas and other repeats that ckptfs_verify compares */
    bool hides_other_views; /* leaves .ckptfs/ with only info.json, and saves reading what they need */
    bool is_served_lazily;  /* as by a mount: a run shows all its checkpoints, and fp16 overflow is sought at
                               once */
};

struct ckptfs;
struct ckptfs_node; /* a file, folder or link, valid until ckptfs_forget or ckptfs_close */
struct ckptfs_reader;

const char *ckptfs_version(void);
/* The instruction set that this machine's kernels use. */
const char *ckptfs_kernels(void);
/* Replaces control characters and broken UTF-8, so that text from a checkpoint can go to a terminal. */
void ckptfs_make_printable(char *text);

/* Sets an option from the text that the command takes, such as "max-shard-size" and "5GB". It borrows
 * `value`. `also` and the flags have no text, and are set directly. */
bool ckptfs_set_option(struct ckptfs_options *options, const char *name, const char *value,
                       struct ckptfs_error *error);

/* Reads the metadata, and refuses a checkpoint that is incomplete or does not determine its weights. With
 * `wait_seconds`, it tries again while the checkpoint is absent or still being written. */
struct ckptfs *ckptfs_open(const char *source, const struct ckptfs_options *options,
                           struct ckptfs_error *error);
void ckptfs_close(struct ckptfs *checkpoint);

/* What `ckptfs info --json` prints. The caller frees it. */
char *ckptfs_describe(const struct ckptfs *checkpoint, bool lists_tensors, struct ckptfs_error *error);
unsigned ckptfs_threads(const struct ckptfs *checkpoint);
/* Where its files are rebuilt: "cpu", or such as "cuda:0 (NVIDIA H100)". */
const char *ckptfs_device_name(const struct ckptfs *checkpoint);
/* Whether a mount on this folder would hide files that the checkpoint is read from. */
bool ckptfs_reads_below(const struct ckptfs *checkpoint, const char *folder);

const struct ckptfs_node *ckptfs_root(const struct ckptfs *checkpoint);
/* Whether it is the root of a lazily served run: the one folder whose entries change. */
bool ckptfs_is_run(const struct ckptfs_node *folder);
/* Readies a folder to be looked into: polls a run, opens one of its checkpoints, or builds .ckptfs/. */
bool ckptfs_enter(const struct ckptfs_node *folder, struct ckptfs_error *error);
/* Takes an entered folder, and returns NULL if it has no such entry. A node stands for the same bytes for as
 * long as it is valid. */
const struct ckptfs_node *ckptfs_lookup(const struct ckptfs_node *folder, const char *name);
/* Undoes that many lookups of a node, so that a checkpoint that has left its run can be freed. */
void ckptfs_forget(const struct ckptfs_node *node, uint64_t lookups);
/* Whether its checkpoint has left the run or was saved again. Its open readers go on, but no more open. */
bool ckptfs_is_gone(const struct ckptfs_node *node);

/* Visits each entry of an entered folder. `visit` must not call this interface. */
typedef void ckptfs_visitor(void *context, const char *name, const struct stat *status);
void ckptfs_list(const struct ckptfs_node *folder, ckptfs_visitor *visit, void *context);

/* A run's link holds still for a process that is reading through it. False if it no longer leads anywhere. */
bool ckptfs_read_link(const struct ckptfs_node *link, pid_t process, char *target, size_t size);
void ckptfs_stat(const struct ckptfs_node *node, struct stat *status);

struct ckptfs_reader *ckptfs_reader_open(const struct ckptfs_node *file, struct ckptfs_error *error);
/* The same, on behalf of another process. */
struct ckptfs_reader *ckptfs_reader_open_for(const struct ckptfs_node *file, pid_t process,
                                             struct ckptfs_error *error);
void ckptfs_reader_close(struct ckptfs_reader *reader);
/* Gives every byte of the range that lies inside the file, and leaves their number in `*size`; or fails. */
bool ckptfs_read(struct ckptfs_reader *reader, uint64_t offset, size_t *size, void *out,
                 struct ckptfs_error *error);

/* Writes the folder to disk. It appears whole and flushed, or not at all. */
bool ckptfs_export(struct ckptfs *checkpoint, const char *folder, struct ckptfs_error *error);
/* The same, as one task of srun, mpirun or torchrun: writes this task's share and waits for no other. The
 * last to finish makes the folder appear, and is told so by `*is_complete`. */
bool ckptfs_export_share(struct ckptfs *checkpoint, const char *folder, bool *is_complete,
                         struct ckptfs_error *error);
/* Makes a running export clean up and fail. Safe to call from a signal handler. */
void ckptfs_interrupt(struct ckptfs *checkpoint);

/* These read everything, and give what `ckptfs verify --json` and `ckptfs diff --json` print. The caller
 * frees it. To ckptfs_verify, a checkpoint that cannot be opened is a finding rather than a failure. */
char *ckptfs_verify(const char *source, const struct ckptfs_options *options, struct ckptfs_error *error);
char *ckptfs_diff(struct ckptfs *first, struct ckptfs *second, struct ckptfs_error *error);

#ifdef __cplusplus
}
#endif

#endif
