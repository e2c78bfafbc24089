# What `cmake --install` and the Debian package hold.
include(CMakePackageConfigHelpers)
set(cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/ckptfs)

install(TARGETS ckptfs)
install(TARGETS ckptfs-shared EXPORT ckptfs)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ TYPE INCLUDE FILES_MATCHING PATTERN *.h)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC RENAME copyright)
install(FILES ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/CHANGELOG.md ${PROJECT_SOURCE_DIR}/SECURITY.md
    TYPE DOC)

install(EXPORT ckptfs NAMESPACE ckptfs:: FILE ckptfs-config.cmake DESTINATION ${cmake_folder})
write_basic_package_version_file(ckptfs-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/ckptfs-config-version.cmake DESTINATION ${cmake_folder})

# Paths are relative, since the prefix can be chosen as late as `cmake --install --prefix`.
file(RELATIVE_PATH pkgconfig_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(ckptfs.pc.in ckptfs.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/ckptfs.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

file(RELATIVE_PATH sbin_to_program ${CMAKE_INSTALL_FULL_SBINDIR} ${CMAKE_INSTALL_FULL_BINDIR}/ckptfs)
foreach(helper mount.ckptfs mount.fuse.ckptfs)
    file(CREATE_LINK ${sbin_to_program} ${CMAKE_CURRENT_BINARY_DIR}/${helper} SYMBOLIC)
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${helper} TYPE SBIN)
endforeach()

install(FILES completion.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions RENAME ckptfs)
install(FILES completion.zsh DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/site-functions RENAME _ckptfs)
install(FILES completion.fish DESTINATION ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d RENAME ckptfs.fish)

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The ckptfs developers")
set(CPACK_PACKAGE_DESCRIPTION "It reads DeepSpeed, FSDP, DCP, verl and Megatron checkpoints without their frameworks,
and rebuilds each byte range when it is read.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_DEPENDS fuse3)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_PRE_BUILD_SCRIPTS ${CMAKE_CURRENT_SOURCE_DIR}/debian_layout.cmake)
include(CPack)
