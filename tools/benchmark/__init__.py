"""Time ckptfs beside the usual converters, and beside the fastest that the machine could go."""
