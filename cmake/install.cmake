# What `cmake --install` copies, and the packages that CPack makes of it.
include(GNUInstallDirs)

install(TARGETS millrace)
install(FILES README.md CHANGELOG.md LICENSE TYPE DOC)
install(FILES "${xgrammar_folder}/LICENSE" "${xgrammar_folder}/NOTICE" DESTINATION "${CMAKE_INSTALL_DOCDIR}/xgrammar")
install(DIRECTORY docs TYPE DOC)
install(DIRECTORY demo DESTINATION "${CMAKE_INSTALL_DATADIR}/millrace")
# systemd looks for users' units there under /usr, /usr/local and ~/.local alike.
install(FILES packaging/millrace.service DESTINATION "${CMAKE_INSTALL_DATADIR}/systemd/user")
install(FILES packaging/millrace.plist DESTINATION "${CMAKE_INSTALL_DATADIR}/millrace")

# The program writes its completions as it is installed, so that they are never those of an earlier build.
if(NOT CMAKE_CROSSCOMPILING)
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/completions")
  install(CODE "
    set(program [==[$<TARGET_FILE:millrace>]==])
    set(scratch [==[${PROJECT_BINARY_DIR}/completions]==])
    set(data_folder [==[${CMAKE_INSTALL_DATADIR}]==])")
  install(SCRIPT cmake/install_completions.cmake)
endif()

set(CPACK_GENERATOR TGZ)
if(EXISTS /etc/debian_version)
  list(APPEND CPACK_GENERATOR DEB)
endif()
string(TOLOWER "millrace-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}" CPACK_PACKAGE_FILE_NAME)
set(CPACK_PACKAGE_CONTACT "The Millrace authors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Runs the full Kimi K3 exactly, streaming its experts from SSDs")
set(CPACK_PACKAGE_DESCRIPTION "One program that downloads, places and runs the model. The weights are not included.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
# Depends comes from the libraries that the program links. CUDA's runtime is static, and its driver optional.
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates)
include(CPack)
