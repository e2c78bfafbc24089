#include "format/format.h"

#include "base/text.h"
#include "container/torch_tensor.h"

/* The first match wins: Megatron's folders are DCP folders too, so it comes before that. */
static const struct format *const formats[] = {
    &deepspeed_format,      &megatron_dist_format, &megatron_ranks_format, &dcp_format,
    &meta_format,           &rank_files_format,    &fsdp_full_format,      &hub_format,
    &dcp_hub_writer_format, &single_file_format,
};

static const char also_hint[] = "If each node saved to its own disk, name the other folders with --also.";

const struct format *format_probe(const struct folder *folder)
{
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (formats[i]->probe(folder))
            return formats[i];
    return NULL;
}

void format_describe_all(char *buffer, size_t size)
{
    buffer[0] = '\0';
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        text_append_item(buffer, size, formats[i]->looks_for);
}

bool format_missing_file(const struct folder *folder, const char *name, struct error *error)
{
    error_set(error, ERROR_INCOMPLETE, "%s: %s is missing", folder->path, name);
    return error_hint(error, "%s", also_hint);
}

bool format_missing_rank(struct loader *loader, const struct folder *folder, uint64_t rank, uint64_t ranks,
                         const char *name)
{
    if (!name)
        return false;
    error_set(loader->error, ERROR_INCOMPLETE, "%s: rank %" PRIu64 " of %" PRIu64 " is missing", folder->path,
              rank, ranks);
    return error_hint(loader->error, "expected %s\n%s", name, also_hint);
}

bool format_check_ranks(struct loader *loader, const struct folder *folder, int64_t ranks)
{
    if (ranks > MAX_RANKS)
        return error_set(loader->error, ERROR_UNSUPPORTED,
                         "%s: has %" PRId64 " ranks, more than the limit of %d", folder->path, ranks,
                         MAX_RANKS);
    return ranks > 0 || error_set(loader->error, ERROR_CORRUPT,
                                  "%s: its files do not say how many ranks wrote them", folder->path);
}

bool format_check_tensors(uint64_t tensors, struct error *error)
{
    return tensors <= MAX_TENSORS ||
           error_set(error, ERROR_UNSUPPORTED, "has more than the limit of %d tensors", MAX_TENSORS);
}

bool format_check_pieces(uint64_t pieces, struct error *error)
{
    return pieces <= MAX_PIECES ||
           error_set(error, ERROR_UNSUPPORTED, "has more than the limit of %d pieces", MAX_PIECES);
}

bool format_hint_one_save(struct error *error)
{
    return error_hint(error, "Copy every rank's files from one save into a folder of their own.");
}

const struct array *format_plain_tensor(void *context, const struct value *value)
{
    struct loader *loader = context;
    struct stored_tensor stored;
    return torch_tensor_parse(value, &stored, loader->error)
               ? array_stored(&stored, loader->arena, loader->error)
               : NULL;
}
