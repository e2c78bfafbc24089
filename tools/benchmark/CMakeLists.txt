add_executable(idle-fuse idle_fuse.c)
target_link_libraries(idle-fuse PRIVATE PkgConfig::FUSE)

add_executable(read-timer read_timer.c)

# tools/bench looks for them beside ckptfs.
set_target_properties(idle-fuse read-timer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
