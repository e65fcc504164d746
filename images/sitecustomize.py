"""Puts /opt/stack before the base's own packages. PYTHONPATH would put it before the standard library."""

import site
import sys

STACK = "/opt/stack"

first = next((n for n, folder in enumerate(sys.path) if folder.endswith("-packages")), len(sys.path))
sys.path.insert(first, STACK)
site.addsitedir(STACK)  # for its .pth files
