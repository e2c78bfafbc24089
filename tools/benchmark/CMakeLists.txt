# tools/bench looks for these beside ckptfs.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_executable(idle-fuse idle_fuse.c)
target_link_libraries(idle-fuse PRIVATE PkgConfig::FUSE)

add_executable(slow-fuse slow_fuse.c)
target_link_libraries(slow-fuse PRIVATE PkgConfig::FUSE)

add_executable(read-timer read_timer.c)
target_link_libraries(read-timer PRIVATE Threads::Threads)

add_executable(library-timer library_timer.c)
target_link_libraries(library-timer PRIVATE ckptfs-core)
