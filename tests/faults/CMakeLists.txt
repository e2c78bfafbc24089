# Needs ASan, under which each allocation from an arena is a block of its own. tests/fuzz/build makes it.
add_executable(ckptfs-faults EXCLUDE_FROM_ALL faults.c injection.c ../fuzz/one_thread.c)
target_include_directories(ckptfs-faults PRIVATE ${PROJECT_SOURCE_DIR}/core)
target_link_libraries(ckptfs-faults PRIVATE ckptfs-core)
target_link_options(ckptfs-faults PRIVATE LINKER:--wrap=parallel_run,--wrap=pread64)
if(CMAKE_C_COMPILER_ID STREQUAL Clang)
    target_compile_options(ckptfs-faults PRIVATE -fno-sanitize=all)
endif()
