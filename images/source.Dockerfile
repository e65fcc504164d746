# What a source build runs on, and what compiles it. compile_torch.py runs in the toolchain, where it can
# keep a compiler cache, and pip.Dockerfile puts its wheel on the libraries.
# What the base has already is not installed again, so a site's own base needs no network.
ARG BASE

FROM ${BASE} AS libraries
USER root
COPY recipe/install_packages.sh recipe/python recipe/pip-*.whl /opt/recipe/
RUN sh /opt/recipe/install_packages.sh libraries
ENV PATH=/opt/python/bin:${PATH}
COPY recipe /opt/recipe
RUN python3 /opt/recipe/pin_libraries.py libraries

FROM libraries AS toolchain
RUN sh /opt/recipe/install_packages.sh toolchain
RUN python3 /opt/recipe/pin_libraries.py toolchain
