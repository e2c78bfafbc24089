/* resume/plain: the checkpoint that Trainer writes on one device or under DDP. */
#include "model/resume/resume.h"

#include "view/weights.h"

static bool add_weights(struct model *model, struct view_request *request, struct error *error)
{
    if (model->adapter)
        return view_adapter(model, request, error);
    const struct catalog *shown = request->shown = view_cast(request, model->trained, error);
    return shown && weights_add(request->folder, "model", shown->tensors.items, shown->tensors.count,
                                view_max_shard_bytes(model), &model->arena, error);
}

bool view_resume_plain(struct model *model, struct view_request *request, struct error *error)
{
    CLEANUP(resume_free) struct resume resume = { 0 };
    if (!resume_start(&resume, model, request, error) || !resume_settle_order(&resume) ||
        !resume_prepare_for_torch(&resume) || !add_weights(model, request, error))
        return false;
    CLEANUP(pickle_free) struct pickle_writer optimizer = pickle_start(&model->arena, error);
    resume_write_optimizer(&resume, &optimizer, false);
    return torch_archive_save(&optimizer, request->folder, "optimizer.pt");
}
