#!/usr/bin/env bash
# Makes a minimal Debian image to stand in for the CUDA base on a host with no image registry.
# The torch wheels bring the CUDA libraries, so nothing else is needed from the base.
set -euo pipefail
tag=${1:-scorewright-base:bookworm}
fail() { echo "error: $1" >&2; exit 3; }

[ "$(id -u)" = 0 ] || fail "debootstrap needs root. Run: sudo make base-image"
command -v debootstrap >/dev/null || fail "debootstrap is not installed. Run: apt-get install debootstrap"
docker info >/dev/null 2>&1 || fail "no Docker engine answers. Start one, then run this again."

work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
echo "Making $tag with debootstrap" >&2
debootstrap --variant=minbase --include=ca-certificates bookworm "$work/root" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} \
    >"$work/log" 2>&1 || { tail -n 20 "$work/log" >&2; fail "debootstrap failed. DEBIAN_MIRROR names another mirror."; }

# Hosts without a registry usually reach packages through a mirror with a certificate of its own.
if [ -f /etc/ssl/certs/ca-certificates.crt ]; then
    cp /etc/ssl/certs/ca-certificates.crt "$work/root/etc/ssl/certs/"
    cp -r /usr/local/share/ca-certificates "$work/root/usr/local/share/" 2>/dev/null || true
fi
rm -f "$work"/root/var/cache/apt/archives/*.deb
tar -C "$work/root" -c . | docker import - "$tag" >/dev/null
echo "Made $tag. To use it:" >&2
echo "export SCOREWRIGHT_BASE_IMAGE=$tag"
