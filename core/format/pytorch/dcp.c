/* A DCP folder, as accelerate, Lightning or a training script leaves it. */
#include "format/pytorch/dcp.h"

#include "base/text.h"
#include "container/torch_file.h"
#include "format/groups.h"
#include "format/optimizer_state.h"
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
    return optimizer_state_excuse(loader, false) &&
           catalog_note(loader->catalog,
                        arena_format(loader->arena, loader->error,
                                     "The optimizer's groups are not shown: %s.", loader->error->message),
                        loader->error);
}

static const struct array *read_state_tensor(void *dcp, const struct value *value)
{
    if (value->kind == VALUE_STAND_IN)
        return dcp_array(dcp, value->external);
    return error_null(((struct dcp *)dcp)->loader->error, ERROR_CORRUPT,
                      "is not among the checkpoint's tensors");
}

/* torchtitan flattens its optimizer into keys such as state.NAME.exp_avg. */
static bool read_flat_state(struct dcp *dcp, const struct value *optimizer)
{
    struct loader *loader = dcp->loader;
    for (size_t i = 0; i < value_pairs(optimizer); i++) {
        const char *rest = text_after(value_text(value_key(optimizer, i)), "state."),
                   *dot = rest ? strrchr(rest, '.') : NULL;
        if (!dot)
            continue;
        const char *name = arena_string(&dcp->scratch, rest, (size_t)(dot - rest), loader->error);
        struct tensor *tensor = name ? groups_find_parameter(loader->catalog, name, &dcp->scratch) : NULL;
        if (!tensor)
            return name && error_set(loader->error, ERROR_UNSUPPORTED,
                                     "the optimizer's state names what the model lacks, %s", name);
        if (!optimizer_state_add(loader, tensor, dot + 1, value_item(optimizer, i), read_state_tensor, dcp))
            return false;
    }
    return true;
}

bool dcp_read_optimizer(struct dcp *dcp, struct loader *loader, const struct value *optimizer)
{
    if (!groups_read_named(loader, optimizer))
        return false;
    if (!optimizer || !loader->wants_state)
        return true;
    return optimizer_state_excuse(loader,
                                  dcp_check_files(dcp) &&
                                      optimizer_state_read_named(loader, optimizer, read_state_tensor, dcp) &&
                                      read_flat_state(dcp, optimizer) && dcp_check_items(dcp, false));
}

static bool read_optimizer(struct dcp *dcp, const struct value *root)
{
    CLEANUP(dcp_close) struct dcp beside = { 0 };
    struct loader *loader = dcp->loader;
    const struct value *optimizer = nested_find_optimizer(root);
    const char *number = text_after(path_name(dcp->folder->path), "pytorch_model_fsdp_");
    if (optimizer || !number)
        return dcp_read_optimizer(dcp, loader, optimizer ? optimizer : value_get(root, "optimizer"));
    const char *relative = arena_format(loader->arena, loader->error, "../optimizer_%s", number);
    if (!dcp_open_optimizer(&beside, loader, dcp->folder, relative, &optimizer))
        return false;
    /* A rank's files are copied together, so where the optimizer's mix two steps, the model's do too. */
    if (optimizer && dcp_check_files(&beside) && !dcp_check_steps(&beside))
        return false;
    return dcp_read_optimizer(&beside, loader, optimizer);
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
    return dcp_check_items(&dcp, true) && dcp_check_steps(&dcp) && nested_note_others(loader, &model) &&
           read_optimizer(&dcp, root);
}

const struct format dcp_format = { dcp_probe, load, "DCP's .metadata", false };
