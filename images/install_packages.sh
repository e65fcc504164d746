#!/bin/sh
# Installs what a stage of source.Dockerfile needs of Debian or Ubuntu. The first stage also makes /opt/python.
set -eu
python=python$(cat /opt/recipe/python)

install() {
    missing=
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing="$missing $package"
    done
    [ -n "$missing" ] || return 0
    # One repository that is gone must not stop the others from serving.
    apt-get update || true
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $missing
    rm -rf /var/lib/apt/lists/*
}

if [ "$1" = libraries ]; then
    install libgomp1 libopenblas-dev
    if ! "$python" -c 'import venv; import sys; sys.version_info >= (3, 12) or __import__("distutils.core")' 2>/dev/null; then
        install "$python" "$python-venv" || {
            echo "This base has no $python. Set the cell's python to a version that it has."
            exit 1
        }
    fi
    "$python" -m venv --without-pip /opt/python
    wheel=$(echo /opt/recipe/pip-*.whl)
    /opt/python/bin/python3 "$wheel/pip" install --no-cache-dir --no-index "$wheel"
else
    install build-essential ccache git
    headers=$(python3 -c 'import sysconfig; print(sysconfig.get_config_var("INCLUDEPY"))')
    [ -e "$headers/Python.h" ] || install "$python-dev"
fi
