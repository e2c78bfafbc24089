if(SKBUILD)
    # A wheel holds no links, so the library gets its plain name.
    set_property(TARGET ckptfs-shared PROPERTY VERSION)
    set_property(TARGET ckptfs-shared PROPERTY SOVERSION)
    set_target_properties(ckptfs ckptfs-shared PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
    install(TARGETS ckptfs ckptfs-shared DESTINATION ckptfs COMPONENT python)
    return()
endif()

# build/python/ckptfs is the package as a wheel holds it, made of links, for the tests and the benchmark.
set(package ${PROJECT_BINARY_DIR}/python/ckptfs)
file(REMOVE_RECURSE ${package})
file(MAKE_DIRECTORY ${package})
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/ckptfs ckptfs/*.py ckptfs/py.typed)
foreach(module IN LISTS modules)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/ckptfs/${module} ${package}/${module} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_BINARY_DIR}/libckptfs.so ${package}/libckptfs.so SYMBOLIC)
file(CREATE_LINK ${PROJECT_BINARY_DIR}/ckptfs ${package}/ckptfs SYMBOLIC)
