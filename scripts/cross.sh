# shellcheck shell=bash
# What the builds for other platforms need. Source common.sh and packages.sh first.

# Unpacks the arm64 builds of the libraries in package_table, and of all that they need, into build-arm64-libraries.
# Installed as a second architecture, they would force upgrades on the machine's own libraries or replace them.
need_arm64_libraries() {
  local folder=${root:?}/build-arm64-libraries packages archive link
  packages=$(package_table | awk '$2 ~ /library:/ { print $3 }' | sort -u | paste -s -d ' ' -)
  [ "$(cat "$folder/unpacked.txt" 2>/dev/null)" != "$packages" ] || return 0
  have apt-get || die "the arm64 libraries come from apt, which is not here; run this on Debian"

  say "Fetching with apt for arm64: $packages"
  rm -rf "$folder"
  mkdir -p "$folder/apt/lists/partial" "$folder/apt/archives/partial"
  : >"$folder/apt/status"
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "APT::Sandbox::User=$(id -un)"
    -o Debug::NoLocking=true -o "Dir::State=$folder/apt" -o "Dir::State::status=$folder/apt/status"
    -o "Dir::Cache=$folder/apt")
  quietly "${apt[@]}" update || say "apt-get update failed; trying the package lists that arrived"
  # shellcheck disable=SC2086 # One word for each package.
  quietly "${apt[@]}" install -y --download-only --no-install-recommends $packages </dev/null ||
    die "apt could not fetch them; check the network, and that a source of yours serves arm64"

  for archive in "$folder"/apt/archives/*.deb; do
    case ${archive##*/} in
      # Each compiler brings its own C and C++ libraries. Linux's headers here would hide what macOS lacks.
      libc6* | libc-* | libcrypt-dev* | libgcc* | libstdc++* | linux-libc-dev*) ;;
      lib* | *-dev_* | zlib*) dpkg-deb --extract "$archive" "$folder" ;;
    esac
  done
  find "$folder" -lname '/*' | while IFS= read -r link; do ln -sfn "$folder$(readlink "$link")" "$link"; done
  rm -rf "$folder/apt"
  echo "$packages" >"$folder/unpacked.txt"
}

# Installs Zig, for its Clang and its copies of libc++ and of macOS's headers, into build-zig.
need_zig() {
  # Its libc++ is LLVM 18's, as is Xcode 16's. A later one would accept what that refuses.
  local folder=${root:?}/build-zig package=ziglang==0.13.0.post1
  [ "$(cat "$folder/installed.txt" 2>/dev/null)" != "$package" ] || return 0

  need_python
  say "Installing with pip into build-zig: $package"
  rm -rf "$folder"
  "${python:?}" -m pip install --quiet --disable-pip-version-check --no-compile --target "$folder" "$package" \
    </dev/null >&2 || die "pip failed; check the network"
  echo "$package" >"$folder/installed.txt"
}
