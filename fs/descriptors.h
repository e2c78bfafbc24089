/* For a process that outlives its caller, and must not hold the caller's pipes and locks. */
#pragma once

/* closefrom(3), which glibc lacks before 2.34. */
void descriptors_close_from(int first);
