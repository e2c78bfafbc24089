#include "format/replicas.h"

bool replicas_add(struct loader *loader, struct replica replica)
{
    if (!loader->keeps_evidence)
        return true;
    return replica.copy && (replica.name = arena_format(loader->arena, loader->error, "%s", replica.name)) &&
           vector_push(loader->arena, &loader->catalog->evidence.replicas, replica, loader->error);
}

bool replicas_add_boxes(struct loader *loader, const char *name, const box_list *boxes, bool may_be_buffer)
{
    CLEANUP(arena_destroy) struct arena scratch = { 0 };
    struct map by_corner = { 0 };
    if (!loader->keeps_evidence)
        return true;
    vector_each (box, boxes) {
        if (!box->values->count)
            continue;
        const char *corner = arena_format(&scratch, loader->error, "%s", shape_text(&box->corner).text);
        if (!corner)
            return false;
        const struct array *first = map_get(&by_corner, corner);
        if (first ? !replicas_add(loader, (struct replica){ name, first, box->values, may_be_buffer })
                  : !map_put(&by_corner, &scratch, corner, box->values, loader->error))
            return false;
    }
    return true;
}
