# shellcheck shell=bash
# Sourced by every step: strict mode, the repository as the working folder, and shared helpers.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Tools and downloads are kept here from one step to the next.
CI_DIR=$PWD/target/ci
mkdir -p "$CI_DIR/bin"
export PATH=$CI_DIR/bin:$PATH
export CARGO_NET_RETRY=10 DEBIAN_FRONTEND=noninteractive

# Each build runs once, so incremental state would only cost time.
export CARGO_INCREMENTAL=0

# For builds that run beside the tests, and so must not replace target/debug/firstseen.
export SIDE_TARGET=$CI_DIR/target

# Stand-ins for the Dockerfile's base images, made by .ci/base-images.
export RUST_IMAGE=firstseen-ci/rust RUNTIME_IMAGE=firstseen-ci/debian

fail() {
    echo "error: $*" >&2
    exit 1
}

# retry COMMAND...: for downloads.
retry() {
    local pause
    for pause in 2 10 30; do
        "$@" && return
        echo "trying again in $pause s: $*" >&2
        sleep "$pause"
    done
    "$@"
}

# wait_for SECONDS COMMAND...: polls until the command succeeds.
wait_for() {
    local deadline=$((SECONDS + $1))
    shift
    until "$@"; do
        ((SECONDS < deadline)) || fail "gave up waiting for: $*"
        sleep 0.5
    done
}

# expect WANTED COMMAND...: the command must succeed and print exactly this.
expect() {
    local wanted=$1 got
    shift
    got=$("$@") || fail "$* failed: $got"
    [[ $got == "$wanted" ]] || fail "$* printed $got, not $wanted"
}

compose() {
    if docker compose version &>/dev/null; then
        docker compose "$@"
    else
        docker-compose "$@"
    fi
}

has_image() {
    docker image inspect "$1" &>/dev/null
}

# debian_root DIR [PACKAGE...]: makes a minimal Debian in DIR, with these packages added.
debian_root() {
    local root=$1 base=$CI_DIR/debian
    shift
    if [[ ! -d $base ]]; then
        retry bootstrap_debian "$base.partial"
        mv "$base.partial" "$base"
    fi
    rm -rf "$root"
    cp -a "$base" "$root"
    if (($#)); then
        cp /etc/hosts /etc/resolv.conf "$root/etc/"
        retry chroot "$root" sh -c 'apt-get -qq update &&
            apt-get -qq install --no-install-recommends "$@" >/dev/null && apt-get clean' - "$@"
    fi
}

bootstrap_debian() {
    rm -rf "$1"
    mkdir -p "$1/etc/dpkg/dpkg.cfg.d"
    echo force-unsafe-io >"$1/etc/dpkg/dpkg.cfg.d/no-sync"
    debootstrap --variant=minbase bookworm "$1" | tail -n 3 && chroot "$1" apt-get clean
}

# import_root DIR IMAGE [OPTION...]: turns DIR into an image, with `docker import`'s options.
import_root() {
    local root=$1 image=$2
    shift 2
    tar -C "$root" -c . | docker import "$@" - "$image"
    rm -rf "$root"
}
