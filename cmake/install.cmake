# What `cmake --install` gives. The folder may be moved afterwards.
if(SKBUILD)
    install(TARGETS skiff_shared LIBRARY DESTINATION skiff)
    return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS skiff)
install(TARGETS skiff_shared EXPORT skiff INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ ${PROJECT_BINARY_DIR}/include/ TYPE INCLUDE)

# Both open the plug-in by its name.
if(TARGET sycl_plugin)
    install(PROGRAMS ${PROJECT_BINARY_DIR}/libskiff_sycl.so TYPE LIB)
    file(RELATIVE_PATH libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
    set_target_properties(skiff PROPERTIES INSTALL_RPATH $ORIGIN/${libraries} BUILD_WITH_INSTALL_RPATH ON)
    set_target_properties(skiff_shared PROPERTIES INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON)
    # A RUNPATH would hide the program's RPATH from this library alone, and so mix two OpenSSLs in conda's Python.
    target_link_options(skiff_shared PRIVATE LINKER:--disable-new-dtags)
endif()

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/skiff)
install(EXPORT skiff NAMESPACE skiff:: FILE skiff-config.cmake DESTINATION ${package})
write_basic_package_version_file(skiff-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/skiff-config-version.cmake DESTINATION ${package})

file(RELATIVE_PATH headers_from_libraries ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/skiff.pc.in skiff.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/skiff.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

install(FILES completions/skiff.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions RENAME skiff)
install(FILES completions/_skiff DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/vendor-completions)
install(FILES completions/skiff.fish DESTINATION ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d)
install(FILES LICENSE README.md TYPE DOC)
install(DIRECTORY docs TYPE DOC)
