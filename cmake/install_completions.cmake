# Runs at install time. install.cmake sets program, scratch and data_folder.
function(install_completions shell folder name)
  # An install as root may have left it.
  file(REMOVE "${scratch}/${name}")
  execute_process(COMMAND "${program}" completions ${shell} OUTPUT_FILE "${scratch}/${name}" COMMAND_ERROR_IS_FATAL ANY)
  if(NOT IS_ABSOLUTE "${data_folder}")
    set(data_folder "${CMAKE_INSTALL_PREFIX}/${data_folder}")
  endif()
  file(INSTALL "${scratch}/${name}" DESTINATION "${data_folder}/${folder}")
  set(CMAKE_INSTALL_MANIFEST_FILES "${CMAKE_INSTALL_MANIFEST_FILES}" PARENT_SCOPE)
endfunction()

install_completions(bash bash-completion/completions millrace)
install_completions(fish fish/vendor_completions.d millrace.fish)
# Under /usr, Debian's zsh does not look in the usual folder.
if(EXISTS /etc/debian_version AND CMAKE_INSTALL_PREFIX MATCHES "/usr$")
  install_completions(zsh zsh/vendor-completions _millrace)
else()
  install_completions(zsh zsh/site-functions _millrace)
endif()
