cmake_minimum_required(VERSION 3.18)
project(ckptfs VERSION 0.1.0 LANGUAGES C)

option(CKPTFS_WERROR "Treat compiler warnings as errors" OFF)
set(CKPTFS_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64)
# A fused multiply-add rounds otherwise, and the bytes must not depend on the instruction set.
add_compile_options(-Wall -Wextra -Wshadow -Wstrict-prototypes -Wvla -ffp-contract=off $<$<BOOL:${CKPTFS_WERROR}>:-Werror>)
if(CKPTFS_SANITIZE)
    add_compile_options(-fsanitize=${CKPTFS_SANITIZE} -fno-sanitize-recover=all)
    add_link_options(-fsanitize=${CKPTFS_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(FUSE REQUIRED IMPORTED_TARGET fuse3>=3.10)
pkg_check_modules(CJSON REQUIRED IMPORTED_TARGET libcjson)
pkg_check_modules(CORE_LIBRARIES REQUIRED IMPORTED_TARGET zlib libzstd libxxhash>=0.8 libpcre2-8 yaml-0.1)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS core/*.c)
add_library(ckptfs-core STATIC ${core_sources})
target_include_directories(ckptfs-core PUBLIC include PRIVATE core)
target_compile_definitions(ckptfs-core PRIVATE CKPTFS_VERSION="${PROJECT_VERSION}")
target_link_libraries(ckptfs-core PRIVATE PkgConfig::CJSON PkgConfig::CORE_LIBRARIES Threads::Threads m)

add_library(ckptfs-fs STATIC fs/operations.c fs/server.c fs/unmount.c)
target_include_directories(ckptfs-fs PUBLIC fs)
target_compile_definitions(ckptfs-fs PRIVATE FUSE_USE_VERSION=$<IF:$<VERSION_LESS:${FUSE_VERSION},3.12>,35,312>)
target_link_libraries(ckptfs-fs PUBLIC ckptfs-core PRIVATE PkgConfig::FUSE)

add_executable(ckptfs tools/cli/main.c tools/cli/mount.c tools/cli/options.c tools/cli/report.c)
target_link_libraries(ckptfs PRIVATE ckptfs-fs PkgConfig::CJSON)
install(TARGETS ckptfs)

add_subdirectory(tools/benchmark)
enable_testing()
add_subdirectory(tests)
