/* A DCP folder, as accelerate, Lightning or a training script leaves it. */
#include "format/pytorch/dcp.h"

#include "base/text.h"
#include "container/torch_file.h"
#include "format/groups.h"
#include "format/pytorch/nested_state.h"
#include "io/path.h"

#include <string.h>

bool dcp_open_optimizer(struct dcp *dcp, struct loader *loader, const struct folder *parent,
                        const char *relative, const struct value **optimizer)
{
    const struct folder *folder =
        relative ? folder_open_relative(parent, relative, loader->arena, loader->error) : NULL;
    const struct value *root;
    *optimizer = NULL;
    if (!folder || !dcp_probe(folder))
        return folder != NULL;
    if (dcp_open(dcp, loader, folder) && (root = dcp_nest(dcp))) {
        *optimizer = nested_find_optimizer(root);
        return true;
    }
    return catalog_note(loader->catalog,
                        arena_format(loader->arena, loader->error,
                                     "The optimizer's groups are not shown: %s.", loader->error->message),
                        loader->error);
}

static bool read_groups(struct loader *loader, const struct folder *folder, const struct value *root)
{
    CLEANUP(dcp_close) struct dcp beside = { 0 };
    const struct value *optimizer = nested_find_optimizer(root);
    const char *number = text_after(path_name(folder->path), "pytorch_model_fsdp_");
    if (!optimizer && number &&
        !dcp_open_optimizer(&beside, loader, folder,
                            arena_format(loader->arena, loader->error, "../optimizer_%s", number),
                            &optimizer))
        return false;
    return groups_read_named(loader, optimizer);
}

/* Lightning keeps its own state in meta.pt. The step is only for show, so a damaged one is passed over. */
static int64_t find_step(struct dcp *dcp, const struct value *root)
{
    struct torch_file meta;
    struct error ignored;
    const char *path = folder_file(dcp->folder, "meta.pt");
    return nested_find_step(
        path && torch_file_open(&meta, dcp->loader->files, path, &dcp->scratch, &ignored) ? meta.root : root);
}

static bool add_entry(struct dcp *dcp, const struct state_entry *entry)
{
    struct loader *loader = dcp->loader;
    if (entry->value->kind == VALUE_STAND_IN)
        return catalog_add(loader->catalog, entry->name, dcp_array(dcp, entry->value->external),
                           loader->error) != NULL;
    return strstr(entry->name, "_extra_state") ||
           catalog_note(loader->catalog,
                        arena_format(loader->arena, loader->error, "%s is not a tensor, and is left out.",
                                     entry->name),
                        loader->error);
}

static bool load(struct loader *loader, const struct folder *folder)
{
    CLEANUP(dcp_close) struct dcp dcp = { 0 };
    struct found_model model;
    const struct value *root;
    if (!dcp_open(&dcp, loader, folder) || !dcp_check_files(&dcp) || !(root = dcp_nest(&dcp)))
        return false;
    if (!nested_find_model(loader, root, &dcp.scratch, &model))
        return error_prefix(loader->error, "%s", folder->path);
    vector_each (entry, &model.entries)
        if (!add_entry(&dcp, entry))
            return error_prefix(loader->error, "%s", folder->path);
    loader->catalog->format =
        text_after(path_name(folder->path), "pytorch_model_fsdp") ? "FSDP sharded state dict" : "DCP";
    loader->catalog->ranks = dcp.ranks;
    loader->catalog->step = find_step(&dcp, root);
    return dcp_check_items(&dcp) && nested_note_others(loader, &model) && read_groups(loader, folder, root);
}

const struct format dcp_format = { dcp_probe, load, "DCP's .metadata", false };
