find_program(LOWDOWN lowdown)
if(NOT LOWDOWN)
    message(STATUS "lowdown was not found, so the man pages are not built")
    return()
endif()

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.[1-8].md)
foreach(source IN LISTS sources)
    string(REGEX MATCH "^(.*)\\.([1-8])" page ${source})
    # The Markdown's title is the page's header, so each heading below it moves up a level.
    add_custom_command(OUTPUT ${page} DEPENDS ${source} VERBATIM
        COMMAND sed -e 1d -e "s/^##/#/" ${CMAKE_CURRENT_SOURCE_DIR}/${source}
            | ${LOWDOWN} -s -Tman --out-no-smarty -o ${page}
            -M title=${CMAKE_MATCH_1} -M section=${CMAKE_MATCH_2} -M "source=ckptfs ${PROJECT_VERSION}")
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${page} DESTINATION ${CMAKE_INSTALL_MANDIR}/man${CMAKE_MATCH_2})
    list(APPEND pages ${page})
endforeach()
add_custom_target(man-pages ALL DEPENDS ${pages})
