# The CUDA back end on the emulated GPU, with sanitizers. tests/test_gpu.py builds the target gpu-tests.
set_property(DIRECTORY PROPERTY EXCLUDE_FROM_ALL ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
if(NOT CKPTFS_SANITIZE)
    add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
    add_link_options(-fsanitize=address,undefined)
endif()

include(engine.cmake)
add_library(gpu-runtime OBJECT emulator.c)

add_executable(test_conduct test_conduct.c)
target_link_libraries(test_conduct PRIVATE gpu-engine gpu-support gpu-runtime)

# In these two, the objects take the place of their twins in the library, whose other stages stay as they are.
add_executable(test_slices test_slices.c device_memory.c)
target_link_libraries(test_slices PRIVATE gpu-engine gpu-runtime ckptfs-core)

add_executable(ckptfs-emulated ${cli_sources})
target_link_libraries(ckptfs-emulated PRIVATE gpu-engine gpu-runtime ckptfs-fs PkgConfig::CJSON)

add_custom_target(gpu-tests DEPENDS test_back_end test_conduct test_slices ckptfs-emulated)

# Only tests/gpu links these. They are listed for clang-tidy.
add_library(gpu-loaders OBJECT loader_engine.c loader_library.c)
