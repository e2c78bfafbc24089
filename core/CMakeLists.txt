option(CKPTFS_CUDA "Build the CUDA back end, if the CUDA toolkit is found" ON)

pkg_check_modules(CORE_LIBRARIES REQUIRED IMPORTED_TARGET GLOBAL
    zlib libzstd libxxhash>=0.8 libdeflate libpcre2-8 yaml-0.1)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS *.c)
add_library(ckptfs-core STATIC ${core_sources})
target_include_directories(ckptfs-core PUBLIC ../include PRIVATE .)
target_compile_definitions(ckptfs-core PRIVATE CKPTFS_VERSION="${PROJECT_VERSION}")
target_link_libraries(ckptfs-core PRIVATE PkgConfig::CJSON PkgConfig::CORE_LIBRARIES Threads::Threads m)

if(CKPTFS_CUDA)
    find_package(CUDAToolkit 12 QUIET)
endif()
if(CKPTFS_CUDA AND CUDAToolkit_FOUND)
    include(gpu/cuda.cmake)
    target_link_libraries(ckptfs-core PRIVATE ckptfs-cuda)
    set_source_files_properties(gpu/no_cuda.c PROPERTIES HEADER_FILE_ONLY ON)
else()
    message(STATUS "Building without the CUDA back end")
endif()
