cmake_minimum_required(VERSION 3.19)
project(ckptfs VERSION 0.2.0 LANGUAGES C
    DESCRIPTION "Shows a sharded training checkpoint as a Hugging Face model folder")

option(CKPTFS_WERROR "Treat compiler warnings as errors" OFF)
set(CKPTFS_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
add_compile_definitions(_GNU_SOURCE _FILE_OFFSET_BITS=64)
# A fused multiply-add rounds otherwise, and the bytes must not depend on the instruction set.
set(c_options -Wall -Wextra -Wshadow -Wstrict-prototypes -Wvla -ffp-contract=off -fno-semantic-interposition
    $<$<BOOL:${CKPTFS_WERROR}>:-Werror>)
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_options}>")
if(CKPTFS_SANITIZE)
    add_compile_options("$<$<COMPILE_LANGUAGE:C>:-fsanitize=${CKPTFS_SANITIZE};-fno-sanitize-recover=all>")
    add_link_options(-fsanitize=${CKPTFS_SANITIZE})
endif()

include(GNUInstallDirs)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(FUSE REQUIRED IMPORTED_TARGET fuse3>=3.10)
pkg_check_modules(CJSON REQUIRED IMPORTED_TARGET libcjson)

add_subdirectory(core)

add_library(ckptfs-shared SHARED $<TARGET_OBJECTS:ckptfs-core>)
set_target_properties(ckptfs-shared PROPERTIES OUTPUT_NAME ckptfs EXPORT_NAME ckptfs LINKER_LANGUAGE C
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_include_directories(ckptfs-shared INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(ckptfs-shared PRIVATE ckptfs-core)
target_link_options(ckptfs-shared PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/include/exports.map)

file(GLOB fs_sources CONFIGURE_DEPENDS fs/*.c)
add_library(ckptfs-fs STATIC ${fs_sources})
target_include_directories(ckptfs-fs PUBLIC fs)
target_compile_definitions(ckptfs-fs PRIVATE FUSE_USE_VERSION=$<IF:$<VERSION_LESS:${FUSE_VERSION},3.12>,35,312>)
target_link_libraries(ckptfs-fs PUBLIC ckptfs-core PRIVATE PkgConfig::FUSE)

file(GLOB cli_sources CONFIGURE_DEPENDS tools/cli/*.c)
add_executable(ckptfs ${cli_sources})
target_link_libraries(ckptfs PRIVATE ckptfs-fs PkgConfig::CJSON)

add_subdirectory(tools/python)
if(NOT SKBUILD)
    add_subdirectory(man)
    add_subdirectory(tools/package)
    add_subdirectory(tools/benchmark)
    enable_testing()
    add_subdirectory(tests)
endif()
