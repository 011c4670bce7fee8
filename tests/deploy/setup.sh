#!/usr/bin/env bash
set -euo pipefail
cd "$(dirname "$0")/../.."
.ci/install kubernetes kubernetes-server kubernetes-client etcd kubernetes-helm docker-compose
.ci/install prometheus prometheus

# The images are built and run as root. Elsewhere those tests skip.
if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
  if ! hash debootstrap buildah bwrap 2>/dev/null; then
    apt-get update --quiet
    apt-get install --quiet --yes --no-install-recommends debootstrap debian-archive-keyring buildah bubblewrap
  fi
  if [ ! -f .tools/debian.tar ]; then
    root=$(mktemp --directory)
    trap 'rm -rf --one-file-system "$root"' EXIT
    chmod 755 "$root"
    # Bookworm's Python is 3.11, as in the Dockerfiles.
    debootstrap --variant=minbase --include=python3-venv,libpython3-dev,python-is-python3,ca-certificates bookworm "$root" >/dev/null
    mkdir -p .tools
    tar --create --file .tools/debian.tar.partial --directory "$root" --exclude '*.deb' --exclude './dev/*' .
    mv .tools/debian.tar.partial .tools/debian.tar
  fi
fi
