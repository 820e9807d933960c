#!/usr/bin/env bash
# Makes a minimal Debian image to stand in for the CUDA base on a host with no image registry.
# The torch wheels bring the CUDA libraries, so nothing else is needed from the base.
# It goes into the Docker engine. With no engine, or given a name that ends in .tar, it is a file for Apptainer.
set -euo pipefail
target=${1:-$(docker info >/dev/null 2>&1 && echo scorewright-base:bookworm || echo scorewright-base.tar)}
fail() { echo "error: $1" >&2; exit 3; }

[ "$(id -u)" = 0 ] || fail "debootstrap needs root. Run: sudo make base-image"
command -v debootstrap >/dev/null || fail "debootstrap is not installed. Run: apt-get install debootstrap"
if [[ $target == *.tar ]]; then
    [ -d "$(dirname -- "$target")" ] || fail "the folder of $target does not exist. Create it, then run this again."
    target=$(realpath -- "$target")
else
    docker info >/dev/null 2>&1 || fail "no Docker engine answers. Start one, or name a .tar file with BASE=."
fi

work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
echo "Making $target with debootstrap" >&2
debootstrap --variant=minbase --include=ca-certificates bookworm "$work/root" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} \
    >"$work/log" 2>&1 || { tail -n 20 "$work/log" >&2; fail "debootstrap failed. DEBIAN_MIRROR names another mirror."; }

# Hosts without a registry usually reach packages through a mirror with a certificate of its own.
if [ -f /etc/ssl/certs/ca-certificates.crt ]; then
    cp /etc/ssl/certs/ca-certificates.crt "$work/root/etc/ssl/certs/"
    cp -r /usr/local/share/ca-certificates "$work/root/usr/local/share/" 2>/dev/null || true
fi
rm -f "$work"/root/var/cache/apt/archives/*.deb
if [[ $target == *.tar ]]; then
    # The layout that `docker save` writes, with one layer and no tag.
    tar -C "$work/root" --exclude './dev/*' -cf "$work/layer.tar" .
    layer=$(sha256sum <"$work/layer.tar" | cut -d ' ' -f 1)
    printf '{"architecture":"amd64","os":"linux","config":{},"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
        "$layer" >"$work/config.json"
    echo '[{"Config":"config.json","RepoTags":null,"Layers":["layer.tar"]}]' >"$work/manifest.json"
    tar -C "$work" -c manifest.json config.json layer.tar >"$target"
    chown "${SUDO_UID:-0}:${SUDO_GID:-0}" "$target"
else
    tar -C "$work/root" -c . | docker import - "$target" >/dev/null
fi
echo "Made $target. To use it:" >&2
printf 'export SCOREWRIGHT_BASE_IMAGE=%q\n' "$target"
