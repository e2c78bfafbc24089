# The engine and the back end, which need no library, and the test that runs on any runtime. Sets `core`.
get_filename_component(core ${CMAKE_CURRENT_LIST_DIR}/../../core ABSOLUTE)
include_directories(${core} ${core}/../include)
# Functions that nothing here calls may refer to stages that are left out.
add_compile_options(-ffunction-sections -fvisibility=hidden)
add_link_options(LINKER:--gc-sections)

file(GLOB engine_sources CONFIGURE_DEPENDS ${core}/engine/*.c ${core}/gpu/*.c)
list(REMOVE_ITEM engine_sources ${core}/gpu/no_cuda.c)
foreach(name base/arena base/dtype base/error base/parallel base/shape base/text catalog/array catalog/pieces
        catalog/prefetch catalog/sources check/change check/elements)
    list(APPEND engine_sources ${core}/${name}.c)
endforeach()
add_library(gpu-engine OBJECT ${engine_sources})
target_link_libraries(gpu-engine PUBLIC Threads::Threads m)

add_library(gpu-support STATIC)
foreach(name device_memory plain_blobs trees)
    target_sources(gpu-support PRIVATE ${CMAKE_CURRENT_LIST_DIR}/${name}.c)
endforeach()

add_executable(test_back_end ${CMAKE_CURRENT_LIST_DIR}/test_back_end.c)
target_link_libraries(test_back_end PRIVATE gpu-engine gpu-support gpu-runtime)
