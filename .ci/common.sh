# shellcheck shell=bash
# Shared by the scripts in this folder, which expect Debian.

fail() {
    echo "error: $*" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

apt_update() {
    as_root apt-get -qq update
}

apt_install() {
    local package missing=()
    for package; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    apt_update
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}" >/dev/null
}

# start_wine COMPILER...    Makes the folder $work, with a Wine prefix that can run Go, and removes it on exit.
start_wine() {
    work=$(mktemp -d)
    export WINEPREFIX=$work/prefix WINEDEBUG=-all
    trap 'wineserver --wait; rm -rf "$work"' EXIT
    # Go's runtime needs this one function of Windows 10, which Debian 12's Wine lacks.
    cat >"$work/prng.c" <<'EOF'
#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *data, SIZE_T size) { return RtlGenRandom(data, (ULONG)size); }
EOF
    wine wineboot --init 2>/dev/null
    wine winecfg -v win10
    "$@" -shared "$work/prng.c" -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll"
}
