find_package(CURL REQUIRED)

millrace_layer(cli
  SOURCES
    batch_command.cc batch_input.cc batch_output.cc benchmark_command.cc benchmark_report.cc chat_command.cc
    chat_input.cc chat_partner.cc completions.cc generation_options.cc group_report.cc group_session.cc image_input.cc
    machine_commands.cc model_options.cc outlook_report.cc output_files.cc pack_commands.cc plan_command.cc
    plan_report.cc prompt_input.cc reply_printer.cc resumable_reply.cc run_command.cc running_servers.cc
    serve_command.cc served_engine.cc server_call.cc server_client.cc setup_commands.cc stats_report.cc stop_signals.cc
    storage_commands.cc stored_command.cc tool_commands.cc
  USES doctor measure options removal server upgrade
  LIBRARIES CURL::libcurl)
include(GNUInstallDirs)
file(RELATIVE_PATH installed_demo "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_DATADIR}/millrace/demo")
set_source_files_properties(generation_options.cc
  PROPERTIES COMPILE_DEFINITIONS MILLRACE_INSTALLED_DEMO="${installed_demo}")
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/demo" "${PROJECT_BINARY_DIR}/demo" SYMBOLIC)

millrace_program(SOURCES main.cc LIBRARIES millrace_cli)
