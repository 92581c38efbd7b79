pkg_check_modules(PICTURES REQUIRED IMPORTED_TARGET libexif libpng libturbojpeg libwebp libwebpdemux)
find_package(GIF 5.1 REQUIRED)

millrace_layer(images
  SOURCES decode.cc decode_gif.cc decode_jpeg.cc decode_png.cc decode_webp.cc image_reader.cc image_rows.cc prepare.cc
  USES model text)
target_link_libraries(millrace_images PRIVATE PkgConfig::PICTURES GIF::GIF)
