#include "export/fingerprint.h"

#include <string.h>
#include <xxhash.h>

static void add_bytes(uint64_t *sum, const void *bytes, size_t size)
{
    *sum = XXH3_64bits_withSeed(bytes, size, *sum);
}

static void add_text(uint64_t *sum, const char *text)
{
    add_bytes(sum, text, text ? strlen(text) + 1 : 0);
}

/* The threads and the device are left out, since they change no byte. */
static void add_options(uint64_t *sum, const struct ckptfs_options *options)
{
    const char *const texts[] = {
        ckptfs_version(), options->base,         options->config,         options->tokenizer, options->tag,
        options->key,     options->strip_prefix, options->adapter_config, options->average
    };
    const uint64_t numbers[] = { options->dtype, options->names, options->view };
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        add_text(sum, texts[i]);
    add_bytes(sum, numbers, sizeof numbers);
    add_bytes(sum, &options->lora_alpha, sizeof options->lora_alpha);
}

/* Mounts of one filesystem may differ in their device and inode numbers. */
static void add_file(uint64_t *sum, const struct file *file)
{
    const struct stat *status = &file->identity;
    const int64_t facts[] = { status->st_size, status->st_mtim.tv_sec, status->st_mtim.tv_nsec,
                              status->st_ctim.tv_sec, status->st_ctim.tv_nsec };
    add_text(sum, file->path);
    add_bytes(sum, facts, sizeof facts);
}

uint64_t fingerprint_of(const struct share *share)
{
    uint64_t sum = 0;
    add_options(&sum, share->job->options);
    vector_each (file, &share->job->files)
        add_file(&sum, *file);
    vector_each (entry, &share->entries) {
        add_text(&sum, entry->path);
        add_bytes(&sum, &entry->node->size, sizeof entry->node->size);
        vector_each (extent, &entry->node->extents)
            if (extent->array->kind == ARRAY_MEMORY)
                add_bytes(&sum, extent->array->memory, array_bytes(extent->array));
    }
    return sum;
}
