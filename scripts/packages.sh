# shellcheck shell=bash
# The packages that Millrace needs, and how to get the missing ones. Source common.sh first.

# The probe says how to tell that a package is there, whoever installed it.
package_table() {
  cat <<'TABLE'
group   probe                  apt                 Homebrew      conda-forge
build   compiler:c++           g++                 llvm          clangxx
build   command:cmake          cmake               cmake         cmake
build   command:ninja          ninja-build         ninja         ninja
build   command:pkg-config     pkg-config          pkgconf       pkg-config
build   library:libhwy         libhwy-dev          highway       libhwy
build   linux-library:liburing liburing-dev        liburing      liburing
build   library:libxxhash      libxxhash-dev       xxhash        xxhash
build   library:nlohmann_json  nlohmann-json3-dev  nlohmann-json nlohmann_json
build   library:libutf8proc    libutf8proc-dev     utf8proc      libutf8proc
build   header-library:boost/beast/http.hpp libboost-dev boost   libboost-devel
build   library:CLI11          libcli11-dev        cli11         cli11
build   library:fmt            libfmt-dev          fmt           fmt
build   linux-library:libedit  libedit-dev         libedit       libedit
build   linux-library:libcurl  libcurl4-openssl-dev curl         libcurl
build   library:libcrypto      libssl-dev          openssl       openssl
build   library:sqlite3        libsqlite3-dev      sqlite        libsqlite
build   library:md4c           libmd4c-dev         md4c          -
build   library:md4c-html      libmd4c-html0-dev   md4c          -
build   library:libturbojpeg   libturbojpeg0-dev   jpeg-turbo    libjpeg-turbo
build   library:libpng         libpng-dev          libpng        libpng
build   linux-library:zlib     zlib1g-dev          zlib          zlib
build   library:libwebpdemux   libwebp-dev         webp          libwebp-base
build   header-library:gif_lib.h libgif-dev        giflib        giflib
build   library:libexif        libexif-dev         libexif       libexif
build   header-library:vulkan/vulkan_core.h libvulkan-dev vulkan-headers libvulkan-headers
build   command:glslangValidator glslang-tools     glslang       glslang
gpu     brew-package:molten-vk -                   molten-vk
gpu     brew-package:vulkan-loader -               vulkan-loader
test    library:gtest          libgtest-dev        googletest    gtest
test    library:gmock          libgmock-dev        googletest    gmock
test    command:openssl        openssl             openssl       openssl
test    command:mpirun         openmpi-bin         open-mpi      -
test    apt-package:libopenmpi-dev libopenmpi-dev  -             -
build   python:ensurepip       python3-venv        python        -
python  python:ensurepip       python3-venv        python
vulkan  command:spirv-cross    spirv-cross         spirv-cross
ggml-vulkan command:glslc      glslc               shaderc
lint    command:git            git                 git
lint    command:clang-format   clang-format        clang-format
lint    command:clang-tidy     clang-tidy          llvm
lint    command:shellcheck     shellcheck          shellcheck
quick-lint apt-command:clang-tidy-22 clang-tidy-22 -
browser command:chromium       chromium            chromium
fuzz    command:clang++        clang               llvm
fuzz    apt-package:libclang-rt-dev libclang-rt-dev -
disks   command:fio            fio                 fio
shells  command:fish           fish                fish
shells  command:zsh            zsh                 zsh
package command:git            git                 git
package command:ccache         ccache              ccache
package apt-command:dpkg-shlibdeps dpkg-dev        -
package apt-command:file       file                -
arm     command:aarch64-linux-gnu-g++ g++-aarch64-linux-gnu -
arm     command:qemu-aarch64   qemu-user           -
TABLE
}

is_installed() {
  local name=${1#*:}
  case ${1%%:*} in
    command) have "$name" ;;
    compiler) [ -n "${CXX:-}" ] || have "$name" ;;
    # --exists would also ask for all that a static link needs.
    library) pkg-config --modversion "$name" >/dev/null 2>&1 ;;
    header-library) [ -f "/usr/include/$name" ] || [ -f "/usr/local/include/$name" ] || [ -f "/opt/homebrew/include/$name" ] ;;
    package) dpkg-query --show --showformat '${Status}' "$name" 2>/dev/null | grep -q 'ok installed' ;;
    apt-*) ! have apt-get || is_installed "${1#apt-}" ;;
    brew-package) have apt-get || ! have brew || [ -d "$(brew --prefix)/opt/$name" ] ;;
    linux-*) [ "$(uname -s)" != Linux ] || is_installed "${1#linux-}" ;;
    python) python3 -c "import $name" 2>/dev/null ;;
  esac
}

# Prints a program that installs conda-forge's packages. Neither apt nor pip has one.
find_conda() {
  command -v micromamba || command -v mamba || command -v conda ||
    die "conda-forge's packages need micromamba, mamba or conda; install one, and put it on PATH"
}

# missing_packages MANAGER GROUP... prints that manager's names for what the groups lack, on one line.
missing_packages() {
  local manager=$1 group probe apt_name brew_name
  shift
  package_table | while read -r group probe apt_name brew_name _; do
    case " $* " in *" $group "*) ;; *) continue ;; esac
    is_installed "$probe" && continue
    if [ "$manager" = Homebrew ]; then echo "$brew_name"; else echo "$apt_name"; fi
  done | sort -u | paste -s -d ' ' -
}

install_with_apt() {
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=120)
  if [ "$(id -u)" -ne 0 ]; then
    have sudo || die "packages are missing and there is no sudo; as root, run: apt-get update && apt-get install $*"
    apt=(sudo "${apt[@]}")
  fi
  say "Installing with apt: $*"
  # One unreachable source fails the update, yet the others may hold all that we need.
  "${apt[@]}" update || say "apt-get update failed; trying the package lists at hand"
  "${apt[@]}" install -y --no-install-recommends "$@"
}

install_with_homebrew() {
  say "Installing with Homebrew: $*"
  brew install "$@"
}

# need_packages GROUP... installs what the groups lack. It leaves standard input and output alone.
need_packages() {
  local manager=apt install=install_with_apt missing
  if ! have apt-get && have brew; then
    manager=Homebrew install=install_with_homebrew
    # Homebrew keeps llvm, and so clang-tidy, off the path.
    PATH=$PATH:$(brew --prefix)/opt/llvm/bin
  fi
  missing=$(missing_packages "$manager" "$@")
  [ -n "$missing" ] || return 0
  have apt-get || have brew ||
    die "packages are missing and neither apt nor Homebrew is here; install what Debian calls: $missing"

  # shellcheck disable=SC2086 # One word for each package.
  "$install" $missing </dev/null >&2 || die "$manager failed; install these yourself and try again: $missing"
  missing=$(missing_packages "$manager" "$@")
  [ -z "$missing" ] || die "installed but not found: $missing; check PATH and PKG_CONFIG_PATH"
}

# Sets `python` to the interpreter of .venv, which it makes or updates to match requirements-dev.txt.
need_python() {
  local venv=${root:?}/.venv requirements=$root/requirements-dev.txt
  python=$venv/bin/python
  # pip leaves the compiling to the first import. Without its result, every worker would compile NumPy and the SDKs again.
  unset PYTHONDONTWRITEBYTECODE
  if cmp -s "$requirements" "$venv/installed.txt" && "$python" -c '' 2>/dev/null; then return 0; fi

  need_packages python
  say "Installing with pip into .venv: the packages of requirements-dev.txt"
  python3 -m venv --clear "$venv" >&2 || die "cannot make .venv; check that python3 has its venv module"
  "$python" -m pip install --quiet --disable-pip-version-check --no-compile -r "$requirements" </dev/null >&2 ||
    die "pip failed; check the network, and that python3 is 3.10 or later"
  cp "$requirements" "$venv/installed.txt"
}
