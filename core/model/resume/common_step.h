/* DeepSpeed keeps one count of Adam's steps for many parameters, so theirs must agree. */
#pragma once

#include "model/resume/resume.h"

/* Gives the count as four little-endian bytes. Steps that would each cost a read are compared when those
 * bytes are first read, which fails if they differ. Every parameter must have a state. */
const struct array *resume_common_step(struct resume *resume);
