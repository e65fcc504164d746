# A cell's pip stack. The controller's pip has put every wheel in wheels/, so the build
# needs no network, and no index password can reach a layer.
ARG BASE

FROM ${BASE} AS install
# This stage is larger than the image. The label lets goldmatrix delete it.
ARG NAME
LABEL org.goldmatrix.scratch=${NAME}
USER root
COPY wheels /wheels
RUN python3 -m pip install --no-cache-dir --no-index --no-deps --target /opt/stack /wheels/*.whl
COPY sitecustomize.py /opt/stack/.site/

FROM ${BASE}
COPY --from=install /opt/stack /opt/stack
ENV PYTHONPATH=/opt/stack/.site NVIDIA_DRIVER_CAPABILITIES=compute,utility
