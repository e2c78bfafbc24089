# Only clang can link this, in the build that ./run makes. Other builds list it for clang-tidy.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(ckptfs-fuzz EXCLUDE_FROM_ALL ${sources})
target_include_directories(ckptfs-fuzz PRIVATE ${PROJECT_SOURCE_DIR}/core)
target_compile_definitions(ckptfs-fuzz PRIVATE CASES="${PROJECT_SOURCE_DIR}/tests/cases")
target_link_libraries(ckptfs-fuzz PRIVATE ckptfs-core PkgConfig::CJSON)
target_link_options(ckptfs-fuzz PRIVATE -fsanitize=fuzzer LINKER:--wrap=parallel_run)
# What the harness itself reaches must not steer the search.
if(CMAKE_C_COMPILER_ID STREQUAL Clang)
    target_compile_options(ckptfs-fuzz PRIVATE -fno-sanitize=all)
endif()
